"""Masks an HTTP body, a URL or any other bytes, and keeps their format."""

import codecs
import re
from urllib.parse import quote_plus, unquote_plus

from reflight_otel.capture.redaction import streams
from reflight_otel.capture.redaction.clean_streams import is_clean
from reflight_otel.capture.redaction.scan import Scan, is_json

_BOUNDARY = re.compile(r'(?i)^multipart/.*boundary="?([^";]+)')
_EVENTS = re.compile(r"\ufeff?\s*(data:|event:|id:|retry:|:)")
_JSON_LINES = re.compile(r"\s*\{[^\n]*\}\r?\n\s*\{")
_TEXT_IN_BINARY = re.compile(rb"[\t\n\r -~]{12,}")
_FIELD = re.compile(r"[^&=]+")


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")


def mask_body(scan: Scan, data: bytes, content_type: str = "", *, of_model: bool = False) -> bytes:
    if boundary := _BOUNDARY.match(content_type):
        delimiter = b"--" + encoded(boundary[1])
        return delimiter.join(_part(scan, part) for part in data.split(delimiter))
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            encoding = "utf-16-le" if data.startswith(codecs.BOM_UTF16_LE) else "utf-16-be"
            return scan.text(data.decode(encoding)).encode(encoding)
        except UnicodeError:
            pass
    if b"\0" in data:
        if not scan.plan.suspects_bytes(data):
            return data
        return _TEXT_IN_BINARY.sub(lambda run: encoded(scan.text(run[0].decode())), data)
    text = decoded(data)
    if content_type.startswith("application/x-www-form-urlencoded"):
        return encoded(_form(scan, text))
    masked = _document(scan, text, of_model)
    if masked == text:
        return data
    return encoded(streams.without_scores(masked) if of_model else masked)


def _document(scan: Scan, text: str, of_model: bool) -> str:
    in_array = of_model and text.startswith("[")
    if _EVENTS.match(text) or in_array or _JSON_LINES.match(text):
        return text if is_clean(scan.plan, text) else streams.mask_stream(scan, text)
    if not scan.plan.suspects(text):
        return text
    return scan.json(text) if is_json(text.removeprefix("\ufeff")) else scan.text(text)


def _part(scan: Scan, part: bytes) -> bytes:
    head, gap, content = part.partition(b"\r\n\r\n")
    head = re.sub(rb'(?<=filename=")[^"]*', lambda name: mask_body(scan, name[0]), head)
    inner = content.removesuffix(b"\r\n")
    if not gap:
        return mask_body(scan, head) if head.strip(b"-\r\n") else head
    return head + gap + mask_body(scan, inner) + content[len(inner) :]


def _form(scan: Scan, text: str) -> str:
    def field(match: re.Match[str]) -> str:
        plain = unquote_plus(match[0], errors="surrogateescape")
        masked = scan.text(plain)
        return match[0] if masked == plain else quote_plus(masked, errors="surrogateescape")

    return scan.text(_FIELD.sub(field, text))  # A field's name may be what gives its value away.


def mask_url(scan: Scan, url: str) -> str:
    address, mark, query = url.partition("?")
    return scan.text(address) + mark + _form(scan, query) if query else scan.text(url)

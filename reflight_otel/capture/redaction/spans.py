"""Which parts of a span hold content, and how each is masked."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from reflight_otel.capture.order import read_chunks, write_chunks
from reflight_otel.capture.redaction.bodies import decoded, encoded, mask_body, mask_url
from reflight_otel.capture.redaction.scan import Scan
from reflight_otel.capture.redaction.streams import resized
from reflight_otel.capture.redaction.values import mask_value
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.payload import Payload
from reflight_otel.schemas.span import Attributes, Span, Value

_FRAMING_HEADERS = ("content-type", "content-length", "transfer-encoding", "date", "retry-after")
_HASH_HEADERS = ("etag", "content-md5", "digest", "content-digest", "repr-digest", "x-goog-hash")


def _pairs(headers: object) -> list[tuple[str, str]]:
    try:
        return [(str(name), str(value)) for name, value in json.loads(str(headers))]
    except (ValueError, TypeError, RecursionError):
        return []


def _headers(scan: Scan, text: str) -> str:
    if not scan.plan.suspects(text):
        return text
    pairs = _pairs(text)
    masked = [(n, v if n in _FRAMING_HEADERS else mask_url(scan, v)) for n, v in pairs]
    return text if masked == pairs else json.dumps(masked, separators=(",", ":"))


_CONTENT: dict[str, Callable[[Scan, str], str]] = {
    attr.HTTP_URL: mask_url,
    attr.HTTP_HEADERS: _headers,
    attr.RUN_NAME: Scan.text,
    attr.RUN_AGENT: Scan.text,
    attr.RUN_TASK: Scan.text,
    attr.RUN_CWD: Scan.text,
    attr.RUN_PROJECT: Scan.text,
    attr.RUN_COMMAND: Scan.json,
    attr.RUN_NOTES: Scan.json,
}


def mask_attributes(scan: Scan, attributes: Attributes) -> dict[str, Value]:
    """Ours that hold content, and all of another instrumentation's."""
    masked = dict(attributes)
    for name, value in attributes.items():
        if name in _CONTENT:
            masked[name] = _CONTENT[name](scan, str(value))
        elif name.startswith(attr.PREFIX):
            continue
        elif isinstance(value, str):
            masked[name] = scan.text(value)
        elif isinstance(value, list | tuple):
            masked[name] = type(value)(scan.text(v) if isinstance(v, str) else v for v in value)
    return masked


def mask_name(scan: Scan, kind: str | None, name: str) -> str:
    """The names of APIs and tools are the program's own, and replay finds things by them."""
    if kind in (Kind.LLM, Kind.TOOL, Kind.MCP):
        return name
    return mask_url(scan, name) if kind == Kind.HTTP else scan.text(name)


def mask_payload(
    scan: Scan, kind: str | None, name: str, data: bytes, attributes: Attributes
) -> bytes:
    if name == attr.DRAWS:
        return _draws(scan, data)
    if name in (attr.STDOUT, attr.FINAL_TEXT):
        return encoded(scan.text(decoded(data)))
    if name == attr.ERROR or kind not in (Kind.LLM, Kind.HTTP):
        return mask_value(scan, data)
    if name == attr.REQUEST:
        return mask_body(scan, data, str(attributes.get(attr.HTTP_REQUEST_TYPE, "")))
    headers = str(attributes.get(attr.HTTP_HEADERS, ""))
    unusual = "multipart/" in headers or "urlencoded" in headers
    content_type = dict(_pairs(headers)).get("content-type", "") if unusual else ""
    return mask_body(scan, data, content_type, of_model=kind == Kind.LLM)


def _draws(scan: Scan, data: bytes) -> bytes:
    """Only the drawn values: the rest of a row says where in the source they belong."""
    if not scan.plan.suspects_bytes(data):
        return data
    try:
        rows, before = json.loads(data), scan.count
        for row in rows:
            row[4] = [scan.text(value) if isinstance(value, str) else value for value in row[4]]
    except (ValueError, TypeError, LookupError, RecursionError):
        return mask_body(scan, data)
    return data if scan.count == before else json.dumps(rows, separators=(",", ":")).encode()


def with_masked_answer(scan: Scan, span: Span) -> Span:
    """Mask the response and the error, and mend what describes them."""
    changed, before = {}, scan.count
    for name in (attr.RESPONSE, attr.ERROR):
        if data := span.data(name):
            masked = mask_payload(scan, span.kind, name, data, span.attributes)
            changed.update({name: Payload.of(masked)} if masked != data else {})
    if not changed:
        return span
    attributes = dict(span.attributes)
    attributes[attr.MASKED] = (span.integer(attr.MASKED) or 0) + scan.count - before
    if attr.RESPONSE in changed:
        attributes |= _describing(span, changed[attr.RESPONSE].data)
    return replace(span, attributes=attributes, payloads={**span.payloads, **changed})


def _describing(span: Span, body: bytes) -> dict[str, Value]:
    mended: dict[str, Value] = {}
    with suppress(ValueError):  # Replay refuses malformed chunks, and says so.
        if chunks := read_chunks(span.text(attr.CHUNKS) or ""):
            sizes, times = zip(*chunks, strict=True)
            sizes_now = resized(sizes, span.data(attr.RESPONSE), body)
            mended[attr.CHUNKS] = write_chunks(zip(sizes_now, times, strict=True))
    if attr.HTTP_HEADERS in span.attributes:
        pairs = [
            (name, str(len(body)) if name == "content-length" else value)
            for name, value in _pairs(span.attributes[attr.HTTP_HEADERS])
            if name not in _HASH_HEADERS
        ]
        mended[attr.HTTP_HEADERS] = json.dumps(pairs, separators=(",", ":"))
    return mended

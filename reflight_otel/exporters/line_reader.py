"""Reads record lines, which are untrusted input."""

import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeVar, get_args

import orjson

from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import FormatError
from reflight_otel.schemas.payload import Payload
from reflight_otel.schemas.span import Attributes, Event, Link, Span, SpanKind

_T = TypeVar("_T")
_SCALARS: Final = frozenset({str, int, float, bool})
_SPAN_KINDS: Final = get_args(SpanKind)
_LARGEST_REQUEST: Final = 2**31
_MOST_PIECES: Final = 10_000_000


class NewerFormat(FormatError):
    """A later version wrote the line, so it must be kept for that version to read."""


class Reference(NamedTuple):
    """A request given as ranges of chunk ids."""

    table: str
    ranges: list[list[int]]
    chunks: list[tuple[int, str]]
    """Those that this line introduces."""


class Line(NamedTuple):
    span: Span
    """Without its request, where that is a reference."""
    request: Reference | None


def load(data: bytes | str) -> Any:
    try:
        return orjson.loads(data)
    except ValueError:  # Perhaps only for the escape of a lone surrogate.
        pass
    try:
        return json.loads(data if isinstance(data, str) else data.decode())
    except UnicodeDecodeError:
        raise FormatError("it is not valid UTF-8") from None
    except (ValueError, RecursionError):
        raise FormatError("it is cut short or is not JSON") from None


def parse_line(line: Any) -> Line:
    """Raises `FormatError` with a clause that says what is wrong; the caller says where."""
    if type(line) is not dict or type(line.get("format")) is not int:
        raise FormatError('it is not a record line, which is a JSON object with a "format" integer')
    if line["format"] > attr.FORMAT_VERSION:
        raise NewerFormat(
            f"it is in format {line['format']}, and this version reads up to "
            f"{attr.FORMAT_VERSION}; upgrade reflight-otel"
        )
    payloads, request = {}, None
    for name, body in _optional(line, "payloads", dict, {}).items():
        if name == attr.REQUEST and type(body) is dict and "ranges" in body:
            request = _reference(body)
        else:
            payloads[name] = _inline(name, body)
    if (span_kind := line.get("span_kind", "internal")) not in _SPAN_KINDS:
        raise FormatError(f'"span_kind" is not one of {", ".join(_SPAN_KINDS)}')
    span = Span(
        trace_id=_required(line, "trace_id", str),
        span_id=_required(line, "span_id", str),
        parent_span_id=_optional(line, "parent_span_id", str, None),
        name=_required(line, "name", str),
        span_kind=span_kind,
        start_ns=_count(line.get("start_ns"), "start_ns"),
        end_ns=None if line.get("end_ns") is None else _count(line["end_ns"], "end_ns"),
        error=_optional(line, "error", str, None),
        attributes=_attributes(line, "attributes"),
        payloads=payloads,
        events=tuple(map(_event, _optional(line, "events", list, ()))),
        links=tuple(map(_link, _optional(line, "links", list, ()))),
        resource=_attributes(line, "resource"),
    )
    return Line(span, request)


def assemble(ranges: Sequence[Sequence[int]], chunks: Mapping[int, bytes]) -> Payload:
    pieces: list[bytes] = []
    try:
        for first, last in ranges:
            pieces.extend(map(chunks.__getitem__, range(first, last + 1)))
    except KeyError as error:
        raise FormatError(f"its request needs chunk {error}, which no line holds") from None
    payload = Payload(tuple(pieces))
    if payload.size > _LARGEST_REQUEST:
        raise FormatError("its request is larger than 2 GiB")
    return payload


def _required(holder: Any, key: str, kind: type[_T]) -> _T:
    value = holder.get(key) if type(holder) is dict else None
    if type(value) is not kind:
        expected = {"str": "a string", "list": "an array", "dict": "an object"}[kind.__name__]
        raise FormatError(f'"{key}" must be {expected}')
    return value


def _optional(holder: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    return default if holder.get(key) is None else _required(holder, key, kind)


def _count(value: Any, key: str) -> int:
    if type(value) is not int or not 0 <= value < 2**63 - 1:
        raise FormatError(f'"{key}" must be a whole number below 2^63')
    return value


def _event(event: Any) -> Event:
    name = _required(event, "name", str)
    return Event(name, _count(event.get("time_ns"), "time_ns"), _attributes(event, "attributes"))


def _link(link: Any) -> Link:
    return Link(_required(link, "trace_id", str), _required(link, "span_id", str))


def _attributes(holder: dict[str, Any], key: str) -> Attributes:
    found: dict[str, Any] = _optional(holder, key, dict, {})
    if _SCALARS.issuperset(map(type, found.values())):
        return found
    return {
        name: tuple(_scalar(name, item) for item in value)
        if type(value) is list
        else _scalar(name, value)
        for name, value in found.items()
    }


def _scalar(name: str, value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) is dict and value.get("double") in ("nan", "inf", "-inf"):
        return float(value["double"])
    raise FormatError(f"the attribute {name} is not a string, number, boolean or array of those")


def _inline(name: str, body: Any) -> Payload:
    try:
        if "base64" in body:
            return Payload.of(b64decode(body["base64"], validate=True))
        return Payload.of(body["text"].encode())
    except (ValueError, TypeError, KeyError, AttributeError):
        raise FormatError(f'the {name} payload has no valid "text" or "base64"') from None


def _reference(body: dict[str, Any]) -> Reference:
    try:
        ranges = [[_count(a, "ranges"), _count(b, "ranges")] for a, b in body["ranges"]]
        chunks = [(_count(number, "chunks"), text) for number, text in body.get("chunks", ())]
        for _, text in chunks:
            text.encode()
    except (ValueError, TypeError, AttributeError):
        raise FormatError('the request has no valid "ranges" and "chunks"') from None
    if any(first > last for first, last in ranges):
        raise FormatError("a range of the request ends before it starts")
    if sum(last - first + 1 for first, last in ranges) > _MOST_PIECES:
        raise FormatError(f"its request has more than {_MOST_PIECES:,} chunks")
    return Reference(_optional(body, "table", str, ""), ranges, chunks)

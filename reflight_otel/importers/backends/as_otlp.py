"""Pieces of OTLP's JSON. A backend's answer is put in that form, whose reader checks it."""

from collections.abc import Mapping
from typing import Any, Final

from reflight_otel.importers.otlp import spans_from_document
from reflight_otel.schemas.span import Span

_ERROR: Final = 2
_KINDS: Final = {"server": 2, "client": 3, "producer": 4, "consumer": 5}


def read_span(fields: Mapping[str, Any], resource: Mapping[str, Any]) -> Span:
    group = {"resource": {"attributes": pairs(resource)}, "scopeSpans": [{"spans": [fields]}]}
    (span,) = spans_from_document({"resourceSpans": [group]})
    return span


def kind(name: Any) -> int:
    return _KINDS.get(name, 1)


def status(failed: bool, message: Any) -> dict[str, Any]:
    return {"code": _ERROR, "message": str(message or "")} if failed else {}


def pairs(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: Any) -> dict[str, Any]:
    match value:
        case None:
            return {}
        case bool():
            return {"boolValue": value}
        case int() if -(2**63) <= value < 2**63:
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list():
            return {"arrayValue": {"values": [_value(item) for item in value]}}
        case dict():
            return {"kvlistValue": {"values": pairs(value)}}
        case _:
            return {"stringValue": str(value)}

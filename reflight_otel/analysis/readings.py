"""What one span says, as the typed fields that steps and the store's columns share."""

import math
from typing import Any, Final

import orjson

from reflight_otel.providers.calls import response_of
from reflight_otel.providers.genai import describe
from reflight_otel.providers.prices import Prices
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Capture, Kind, Outcome, RunStatus
from reflight_otel.schemas.messages import ModelResponse
from reflight_otel.schemas.span import Attributes, Recording, Span
from reflight_otel.schemas.values import TAG, read_plain
from reflight_otel.store.cells import Row, to_json

_TAG: Final = TAG.encode()
_TOKENS: Final = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)


def call_rows(recording: Recording, prices: Prices | None) -> list[Row]:
    """By step."""
    return [
        interpret(span, prices)[1]
        | {name: getattr(span, name) for name in ("span_id", "name", "start_ns", "end_ns")}
        for span in recording.calls
    ]


def interpret(span: Span, prices: Prices | None) -> tuple[Attributes, Row]:
    """The span's description and its reading, for one parse of a model's answer."""
    response = response_of(span) if span.kind == Kind.LLM else None
    derived = describe(span, prices, response)
    return derived, reading_of(span, derived, response)


def place_of(span: Span) -> Row:
    """The fields that need no payload to be read."""
    within = span.text(attr.WITHIN)
    return {
        "run_id": span.run_id,
        "kind": span.kind,
        "part": span.part,
        "seq": span.integer(attr.SEQ),
        "call": span.text(attr.CALL),
        "within": within,
        "outcome": span.text(attr.OUTCOME),
        "http_status": span.integer(attr.HTTP_STATUS),
        "is_uncaught": span.text(attr.TOOL_CAPTURE) == Capture.INFERRED and not within,
        "is_error": False,
    }


def reading_of(span: Span, derived: Attributes, response: ModelResponse | None = None) -> Row:
    """`derived` is the span's description. The request of a model call is not read."""
    row = place_of(span)
    kind = row["kind"]
    if attr.ERROR in span.payloads and not span.error:
        row["problem"] = _text(read_plain(span.data(attr.ERROR)))
    else:
        row["problem"] = span.error or None
    row["is_error"] = bool(
        row["outcome"] == Outcome.ERROR
        or span.integer(attr.TOOL_IS_ERROR)
        or (row["http_status"] or 0) >= 400
    )
    if kind == Kind.LLM:
        _add_model_call(row, {**derived, **span.attributes}, response or response_of(span))
    elif kind in (Kind.RUN, Kind.PART):
        _add_boundary(row, span)
    elif kind not in (Kind.HTTP, None):
        _add_values(row, span)
    if row["outcome"] == Outcome.SIGNAL:
        row["problem"] = None
    return row


def _add_model_call(row: Row, attributes: Attributes, response: ModelResponse) -> None:
    cost, requests = attributes.get(attr.COST_USD), response.tool_requests
    answered = (row["http_status"] or 0) < 400
    row |= {name: getattr(response.usage, name) for name in _TOKENS}
    row |= {
        "provider": attributes.get("gen_ai.provider.name"),
        "request_model": attributes.get("gen_ai.request.model"),
        "model": response.model,
        "cost_usd": cost if isinstance(cost, int | float) and math.isfinite(cost) else None,
        "requested_tools": [request.name for request in requests] if answered else None,
        "requested_arguments": to_json([r.arguments for r in requests]) if requests else None,
        "finish_reason": response.choices[0].finish_reason if response.choices else None,
        "result": response.text or None,
    }
    if response.error:
        row["is_error"], row["problem"] = True, response.error


def _add_values(row: Row, span: Span) -> None:
    row["call_id"] = span.text(attr.TOOL_CALL_ID)
    if attr.REQUEST in span.payloads:
        data = span.data(attr.REQUEST)
        row["arguments"] = data.decode() if _is_plain(data) else to_json(read_plain(data))
    if attr.RESPONSE in span.payloads:
        data, is_generator = span.data(attr.RESPONSE), attr.CHUNKS in span.attributes
        if not is_generator and data.startswith((b"{", b"[")) and _is_plain(data):
            row["result"] = data.decode()
        else:
            row["result"] = _text(read_plain(data, lines=is_generator))
    elif attr.ERROR in span.payloads:
        row["result"] = row["problem"] = _text(read_plain(span.data(attr.ERROR)))


def _is_plain(data: bytes) -> bool:
    """Whether reading the value and writing it as plain JSON would only give the same text."""
    try:
        return _TAG not in data and orjson.dumps(orjson.loads(data)) == data
    except (ValueError, TypeError):
        return False


def _add_boundary(row: Row, span: Span) -> None:
    if span.end_ns is None:
        return
    parts = span.json(attr.RUN_PARTS, {})
    unstated = RunStatus.COMPLETED if span.error is None else RunStatus.ERROR
    stated = span.text(attr.RUN_STATUS) or unstated
    row["status"] = RunStatus.INCOMPLETE if None in parts.values() else stated
    row["sealed_calls"], row["sealed_parts"] = span.integer(attr.SEAL_INDEX), list(parts)
    if attr.FINAL_TEXT in span.payloads:
        row["result"] = span.payloads[attr.FINAL_TEXT].text


def _text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)

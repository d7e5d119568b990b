"""Spans as OTLP protobuf messages."""

from collections.abc import Iterable
from typing import Final

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from reflight_otel.exporters.content import SCOPE, outgoing
from reflight_otel.providers.prices import Prices
from reflight_otel.providers.transcripts import Transcripts
from reflight_otel.providers.wire import encodable
from reflight_otel.schemas.span import Attributes, Span, Value

_UNNAMED: Final[Attributes] = {"service.name": "unknown_service"}
_SAMPLED: Final = 1


def export_request(
    spans: Iterable[Span], *, content: str = "full", prices: Prices | None = None
) -> ExportTraceServiceRequest:
    """A span that never ended has no end time, which OTLP writes as 0."""
    transcripts = Transcripts()
    return encode(outgoing(span, content, prices, transcripts) for span in spans)


def encode(sent: Iterable[Span]) -> ExportTraceServiceRequest:
    """Takes spans that have been through `outgoing`."""
    request = ExportTraceServiceRequest()
    groups: dict[str, trace_pb2.ScopeSpans] = {}
    for span in sent:
        resource = span.resource or _UNNAMED
        if (key := repr(sorted(resource.items()))) not in groups:
            group = request.resource_spans.add()
            group.resource.attributes.extend(_pairs(resource))
            groups[key] = group.scope_spans.add()
            groups[key].scope.name = SCOPE
        _fill(groups[key].spans.add(), span)
    return request


def _fill(message: trace_pb2.Span, span: Span) -> None:
    message.trace_id = bytes.fromhex(span.trace_id)
    message.span_id = bytes.fromhex(span.span_id)
    message.parent_span_id = bytes.fromhex(span.parent_span_id or "")
    message.flags = _SAMPLED
    message.name = encodable(span.name)
    message.kind = trace_pb2.Span.SpanKind.Value(f"SPAN_KIND_{span.span_kind.upper()}")
    message.start_time_unix_nano = max(span.start_ns, 0)
    message.end_time_unix_nano = max(span.end_ns or 0, 0)
    message.attributes.extend(_pairs(span.attributes))
    if span.error is not None:
        message.status.code = trace_pb2.Status.STATUS_CODE_ERROR
        message.status.message = encodable(span.error)
    for event in span.events:
        message.events.add(
            name=encodable(event.name),
            time_unix_nano=max(event.time_ns, 0),
            attributes=_pairs(event.attributes),
        )
    for link in span.links:
        message.links.add(
            trace_id=bytes.fromhex(link.trace_id), span_id=bytes.fromhex(link.span_id)
        )


def _pairs(attributes: Attributes) -> list[KeyValue]:
    return [KeyValue(key=encodable(key), value=_value(value)) for key, value in attributes.items()]


def _value(value: Value) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=encodable(value))
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, int):
        fits = -(2**63) <= value < 2**63
        return AnyValue(int_value=value) if fits else AnyValue(string_value=str(value))
    if isinstance(value, float):
        return AnyValue(double_value=value)
    return AnyValue(array_value=ArrayValue(values=map(_value, value)))

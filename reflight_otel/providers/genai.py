"""The `gen_ai.*` attributes of a span, derived from what was recorded."""

from collections.abc import Mapping
from typing import Any

from reflight_otel.providers import semconv, wire
from reflight_otel.providers.calls import api_of, provider_of, response_of
from reflight_otel.providers.hosts import endpoint_of
from reflight_otel.providers.prices import Prices
from reflight_otel.providers.transcripts import Transcripts
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas import values
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.messages import ModelResponse
from reflight_otel.schemas.span import Span, Value

_OPERATION = "gen_ai.operation.name"


def describe(
    span: Span, prices: Prices | None, response: ModelResponse | None = None
) -> dict[str, Value]:
    """The small attributes. The request, which holds the whole conversation, is not read.

    `response` is a model call's answer, if the caller has read it already.
    """
    found: dict[str, Any] = {}
    kind = span.kind
    if kind == Kind.LLM:
        found = _model_call(span, prices, response or response_of(span))
    elif kind == Kind.TOOL:
        found = {
            _OPERATION: "execute_tool",
            "gen_ai.tool.name": span.text(attr.CALL),
            "gen_ai.tool.call.id": span.text(attr.TOOL_CALL_ID),
        }
    elif kind == Kind.RUN:
        agent = span.text(attr.RUN_AGENT) or span.text(attr.RUN_NAME)
        found = {_OPERATION: "invoke_agent", "gen_ai.agent.name": agent}
    if url := span.text(attr.HTTP_URL):
        endpoint = endpoint_of(url)
        found["server.address"], found["server.port"] = endpoint.host, endpoint.port
    if kind is not None and "error.type" not in span.attributes:
        found["error.type"] = _error_type(span, found.get("error.type"))
    else:
        found["error.type"] = span.attributes.get("error.type")
    return _exportable(found)


def describe_content(span: Span, transcripts: Transcripts) -> dict[str, Value]:
    """What was said: parameters, messages and tool definitions, or a tool's input and output.

    A caller with many spans passes the same `transcripts` for each.
    """
    if span.kind == Kind.LLM:
        return _conversation(span, transcripts)
    if span.kind != Kind.TOOL:
        return {}
    found: dict[str, Value] = {}
    for payload, name in ((attr.REQUEST, "arguments"), (attr.RESPONSE, "result")):
        if payload in span.payloads:
            # The codec writes no line break but those between a generator's items.
            data = span.data(payload)
            plain = values.read_plain(data, lines=payload == attr.RESPONSE and b"\n" in data)
            text = plain if isinstance(plain, str) else wire.dumps(plain)
            found[f"gen_ai.tool.call.{name}"] = wire.encodable(text)
    return found


def _model_call(span: Span, prices: Prices | None, response: ModelResponse) -> dict[str, Any]:
    api, provider = api_of(span), provider_of(span)
    requested = span.text(attr.MODEL) or span.text(semconv.REQUEST_MODEL)
    reasons = [wire.encodable(c.finish_reason) for c in response.choices if c.finish_reason]
    found = {
        _OPERATION: api.operation if api else span.text(_OPERATION) or "chat",
        semconv.PROVIDER: provider,
        semconv.REQUEST_MODEL: requested,
        semconv.RESPONSE_MODEL: response.model,
        semconv.RESPONSE_ID: response.id,
        semconv.FINISH_REASONS: tuple(reasons) or None,
        "error.type": "provider_error" if response.error else None,
        **{names[0]: getattr(response.usage, field) for field, names in semconv.USAGE.items()},
    }
    if span.integer(attr.SERVED):
        found[attr.COST_USD] = 0.0  # The run that it was served from paid for it.
    elif prices is not None and response.usage.input_tokens is not None:
        model = prices.choose(provider, response.model, requested)
        found[attr.COST_USD] = prices.cost(provider, model, response.usage, span.start_ns)
    return found


def _error_type(span: Span, reported: str | None) -> str | None:
    if (status := span.integer(attr.HTTP_STATUS) or 0) >= 400:
        return str(status)
    if attr.ERROR in span.payloads:
        return values.class_name(dict(wire.mapping(wire.loads(span.data(attr.ERROR))))) or "_OTHER"
    if span.integer(attr.TOOL_IS_ERROR):
        return "tool_error"
    return reported or (None if span.error is None else "_OTHER")


def _conversation(span: Span, transcripts: Transcripts) -> dict[str, Value]:
    request = transcripts.of(span)
    content = {
        semconv.SYSTEM: list(map(semconv.part_json, request.instructions)),
        semconv.OUTPUT: list(map(semconv.answer_json, response_of(span).choices)),
        semconv.TOOLS: list(map(semconv.tool_json, request.tools)),
    }
    return {
        **{semconv.REQUEST + name: value for name, value in request.parameters.items()},
        **({semconv.INPUT: request.messages} if request.messages else {}),
        **{name: wire.dumps(entries) for name, entries in content.items() if entries},
    }


def _exportable(found: Mapping[str, Any]) -> dict[str, Value]:
    return {
        name: wire.encodable(value) if isinstance(value, str) else value
        for name, value in found.items()
        if value is not None
    }

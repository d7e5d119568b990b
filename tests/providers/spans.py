"""Spans and streams as the recorder would have left them."""

import json
from urllib.parse import urlsplit

from reflight_otel.providers.apis import classify
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.payload import Payload
from reflight_otel.schemas.span import Span
from tests.support.shared import shared_data

JUNE_2025_NS = 1_750_000_000 * 10**9


def span_of(attributes, **payloads):
    return Span(
        trace_id="1" * 32,
        span_id="2" * 16,
        name="call",
        start_ns=JUNE_2025_NS,
        attributes=attributes,
        payloads={name: Payload.of(encoded(body)) for name, body in payloads.items()},
    )


def llm_span(url, request, response, status=200):
    path = urlsplit(url).path
    api = classify("POST", path, request)
    attributes = {
        attr.KIND: "llm",
        attr.CALL: api.id,
        attr.MODEL: api.model(path, request),
        attr.HTTP_URL: url,
        attr.HTTP_STATUS: status,
    }
    return span_of(attributes, request=request, response=response)


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def sse(*events):
    lines = (f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    return "".join(lines).encode()


def sample_traffic():
    """The name, span and expected reading of each exchange that other projects recorded."""
    found = []
    for path in sorted(shared_data("provider-traffic").glob("*.json")):
        for position, exchange in enumerate(json.loads(path.read_text())["exchanges"]):
            request, body = json.loads(exchange["request_body"]), exchange["response_body"]
            span = llm_span(exchange["url"], request, body.encode(), exchange["status"])
            found.append((f"{path.stem}[{position}]", span, exchange["expect"]))
    assert found
    return found

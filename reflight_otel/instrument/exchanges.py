"""An HTTP exchange, whichever client library makes it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import SplitResult, urlsplit

from reflight_otel.capture.flow import Flow
from reflight_otel.capture.policy import Delivery, Ended, Opened, Ticket
from reflight_otel.capture.redaction.environment import remember
from reflight_otel.capture.scope import Scope
from reflight_otel.instrument import discovery, http_rules
from reflight_otel.instrument.abridging import Abridger
from reflight_otel.instrument.outcomes import shielded
from reflight_otel.instrument.tool_requests import Answer, ToolRequests
from reflight_otel.providers import apis, wire
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, Outcome
from reflight_otel.schemas.span import Value

_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_LAST_EVENT = b"data: [DONE]"


@dataclass(frozen=True, slots=True)
class Target:
    """A request that may be recorded, before its body is read."""

    method: str
    url: SplitResult
    content_type: str
    recorded_anyway: bool


def target_of(scope: Scope, method: str, url: str, headers: Mapping[str, str]) -> Target | None:
    """None for the application's other traffic, which is left untouched."""
    agent, content_type = headers.get("user-agent", ""), headers.get("content-type", "")
    target = _target(method.upper(), url, agent, content_type, scope.settings.http)
    if target:
        _remember_keys(*(headers.get(name, "") for name in _KEY_HEADERS))
    return target


@lru_cache(maxsize=256)
def _target(
    method: str, url: str, user_agent: str, content_type: str, hosts: tuple[str, ...]
) -> Target | None:
    try:
        parts = urlsplit(url)
        anyway = http_rules.is_other_traffic(parts, user_agent, hosts)
    except ValueError:
        return None
    if anyway or apis.could_be_model_call(method, parts.path):
        return Target(method, parts, content_type, anyway)
    return None


@lru_cache(maxsize=16)
def _remember_keys(*values: str) -> None:
    """A key given in code has no variable and may have no known shape, yet servers echo it."""
    remember(value.rpartition(" ")[2] for value in values if value)


class Exchange:
    """The ticket of an HTTP call. What passes through it also tells which tools are awaited."""

    def __init__(self, scope: Scope, ticket: Ticket, answer: Answer | None) -> None:
        self.scope = scope
        self.served = ticket.served
        self._ticket = ticket
        self._answer = answer
        self._tail: tuple[bytes, bytes] = (b"", b"")
        self._over = False

    def opened(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        kept = json.dumps(
            http_rules.kept_headers(headers, self.scope.settings), separators=(",", ":")
        )
        self.report(Opened({attr.HTTP_STATUS: status, attr.HTTP_HEADERS: kept}))

    async def next(self, flow: Flow) -> Delivery:
        try:
            delivery = await self._ticket.next(flow)
        except BaseException:
            self.report(Ended(Outcome.CANCELLED))
            raise
        self._see(delivery)
        return delivery

    def report(self, delivery: Delivery) -> None:
        if not self._over:
            self._see(delivery)
            self._ticket.report(delivery)

    def closed(self) -> None:
        # openai's stream closes at its last event, without waiting for the end of the body.
        whole = b"".join(piece[-32:] for piece in self._tail).rstrip().endswith(_LAST_EVENT)
        self.report(Ended(Outcome.COMPLETE if whole else Outcome.CLOSED))

    def _see(self, delivery: Delivery) -> None:
        if isinstance(delivery, bytes):
            earlier, last = self._tail
            self._tail = (earlier[-32:] + last[-32:] if len(delivery) < 32 else b"", delivery)
            if self._answer:
                self._answer.chunks.append(delivery)
        elif isinstance(delivery, Ended):
            self._over = True
            if self._answer:
                self._answer.over = True


async def begin(scope: Scope, target: Target, body: bytes, flow: Flow) -> Exchange | None:
    """None if the body shows that this is not a call to record after all."""
    document = _document(scope, body) if target.method == "POST" else None
    api = apis.classify(target.method, target.url.path, document)
    if api is None and not target.recorded_anyway:
        return None
    url = http_rules.without_credentials(target.url, model_call=api is not None)
    attributes: dict[str, Value] = {attr.HTTP_METHOD: target.method, attr.HTTP_URL: url.geturl()}
    if not target.content_type.startswith("application/json"):
        attributes[attr.HTTP_REQUEST_TYPE] = target.content_type
    answer = None
    if api:
        attributes[attr.MODEL] = api.model(url.path, document) or ""
        with shielded(scope):
            answer = scope.state(ToolRequests).model_call(scope, api, document, discovery.watch)
        if answer and answer.watched:
            attributes[attr.WATCHED_TOOLS] = json.dumps(answer.watched, separators=(",", ":"))
        call = scope.call(Kind.LLM, api.id, body, attributes)
    else:
        name = f"{target.method} {url.path or '/'}{'?' if url.query else ''}{url.query}"
        call = scope.call(Kind.HTTP, name, body, attributes)
    return Exchange(scope, await scope.policy.begin(call, flow), answer)


def _document(scope: Scope, body: bytes) -> dict[str, Any] | None:
    document = wire.loads(scope.state(Abridger).abridged(body))
    return document if isinstance(document, dict) else None


def head_of(opened: Opened) -> tuple[int, list[tuple[str, str]]]:
    """The status and headers of a recorded response."""
    pairs = json.loads(str(opened.attributes.get(attr.HTTP_HEADERS, "[]")))
    return int(str(opened.attributes[attr.HTTP_STATUS])), [(str(n), str(v)) for n, v in pairs]

"""Turns one process's calls in one run into masked, sealed spans."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count

from reflight_otel.capture import faults
from reflight_otel.capture.flow import busy_stretch
from reflight_otel.capture.identity import Identity, application_span, new_id
from reflight_otel.capture.order import write_chunks, write_order
from reflight_otel.capture.policy import Call, Delivery, Ended, Opened, Ticket
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.capture.seal import Chain, Hasher, key_from_environment
from reflight_otel.capture.serial import serially
from reflight_otel.providers.apis import API_BY_ID
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, Outcome
from reflight_otel.schemas.payload import Payload
from reflight_otel.schemas.span import Attributes, Link, Sink, Span, Value

_OVER_THE_WIRE = (Kind.LLM, Kind.HTTP, Kind.MCP)


class Part:
    """Apart from `guarded` and `next_event`, its methods run only under `serially`."""

    def __init__(
        self,
        identity: Identity,
        part: str,
        sink: Sink,
        start_ns: int,
        redactor: Redactor | None = None,
    ) -> None:
        self.identity = identity
        self.redactor = redactor or Redactor()
        self.id = part
        self.broken = False
        """Something was lost, so the run is incomplete."""
        self.in_flight: dict[OpenCall, None] = {}
        self.when_idle: Callable[[], None] | None = None
        self._events = count()
        self._stretch: object = None
        self._only_one_in_stretch: str | None = None
        self.chain = Chain(key_from_environment())
        self._sink = sink
        self._hasher = Hasher()
        self._calls = count()
        self._latest_start = start_ns
        self._is_root = part == attr.ROOT_PART
        self._own = Span(
            trace_id=identity.trace_id,
            span_id=identity.root_span_id if self._is_root else new_id(),
            parent_span_id=identity.parent_span_id if self._is_root else identity.root_span_id,
            name="process",
            start_ns=start_ns,
        )

    def guarded(self, action: Callable[[], None]) -> None:
        """Do a write in its turn. Whatever goes wrong in it stays away from the agent."""

        def attempt() -> None:
            try:
                action()
            except Exception as error:
                self._lost(error)

        serially(attempt)

    def next_event(self, ticket: "OpenCall") -> int:
        event, stretch = next(self._events), busy_stretch()
        if stretch is None or stretch is not self._stretch:
            self._stretch, self._only_one_in_stretch = stretch, ticket.span_id
        elif self._only_one_in_stretch != ticket.span_id:
            self._only_one_in_stretch = None
            ticket.unpaused.append(event)
        return event

    def _lost(self, error: Exception) -> None:
        self.broken = True
        message = f"{faults.describe(error)}. The agent goes on; its run is incomplete."
        faults.say_once(message, key=type(error).__name__)

    def _emit(self, span: Span) -> None:
        try:
            if span.end_ns is None:
                self._sink.start(self.chain.sign_start(span))
            else:
                self._write_sealed(self.chain.seal(span))
        except OSError as error:
            self._lost(error)

    def _write_sealed(self, span: Span) -> None:
        try:
            self._sink.end(span)
        except BaseException:
            self.chain.lose_last()
            raise

    def _attributes(self, kind: Kind, own: Attributes) -> dict[str, Value]:
        return {
            attr.FORMAT: attr.FORMAT_VERSION,
            attr.KIND: kind.value,
            attr.RUN_ID: self.identity.run_id,
            attr.PART: self.id,
            **self._storable(own),
        }

    def _storable(self, attributes: Attributes) -> dict[str, Value]:
        return _clean(self.redactor.attributes(attributes))

    def open(self, attributes: Attributes) -> None:
        kind = Kind.RUN if self._is_root else Kind.PART
        attributes = self._attributes(kind, attributes)
        name = f"invoke_agent {attributes.get(attr.RUN_AGENT, '')}" if self._is_root else "process"
        self._own = replace(self._own, name=name.strip(), attributes=attributes)
        self._emit(self._own)

    def seal(
        self, attributes: Attributes, payloads: Mapping[str, bytes], error: str | None
    ) -> None:
        self._emit(
            replace(
                self._own,
                end_ns=max(time.time_ns(), self._latest_start),
                error=error,
                attributes={**self._own.attributes, **self._storable(attributes)},
                payloads={
                    name: self.redactor.payload(name, data) for name, data in payloads.items()
                },
            )
        )

    def start(self, ticket: "OpenCall", call: Call, draws: bytes, quiet: bool = False) -> None:
        """`quiet` writes no start record, for a call that ends at once."""
        # Steps are told apart by their start times, and some backends keep only microseconds.
        self._latest_start = max(time.time_ns(), self._latest_start + 1000)
        sequence = next(self._calls)
        payloads = {attr.REQUEST: self.redactor.request(call.kind, call.body, call.attributes)}
        if draws:
            payloads[attr.DRAWS] = self.redactor.payload(attr.DRAWS, draws)
        own: dict[str, Value] = {
            attr.SEQ: sequence,
            attr.CALL: self.redactor.name(call.kind, call.name),
            attr.LANE: call.lane.path,
            attr.SITE: call.site or "",
            attr.WITHIN: call.within or "",
            **call.attributes,
            **{attr.sha256_of(name): self._hasher.sha256(each) for name, each in payloads.items()},
        }
        ticket.events.append(self.next_event(ticket))
        own[attr.ORDER] = write_order(ticket.events)
        attributes = self._attributes(call.kind, own)
        nests = ticket.under is not None and ticket.under.trace_id == self.identity.trace_id
        below_root = nests and ticket.under and ticket.under.span_id != self.identity.parent_span_id
        nearest = ticket.under.span_id if ticket.under and below_root else self._own.span_id
        ticket.label = f"s{sequence}"
        ticket.span = Span(
            trace_id=self.identity.trace_id,
            span_id=ticket.span_id or new_id(),
            parent_span_id=call.within or nearest,
            name=span_name(call.kind, attributes),
            span_kind="client" if call.kind in _OVER_THE_WIRE else "internal",
            start_ns=self._latest_start,
            attributes=attributes,
            payloads=payloads,
            links=(ticket.under,) if ticket.under and not nests else (),
        )
        self.in_flight[ticket] = None
        if not quiet:
            self._emit(ticket.span)

    def end(self, ticket: "OpenCall", ended: Ended) -> None:
        if ticket.span is None or ticket not in self.in_flight:
            return
        del self.in_flight[ticket]
        try:
            self._emit(self.redactor.answer(self._finished(ticket, ticket.span, ended)))
        finally:
            ticket.span, ticket.chunks = None, []
            if self.when_idle and not self.in_flight:
                self.when_idle()

    def _finished(self, ticket: "OpenCall", span: Span, ended: Ended) -> Span:
        chunks = list(ticket.chunks)  # Another thread may still be reading when the process exits.
        events = ticket.events + [event for event, _, _ in chunks] + [self.next_event(ticket)]
        times = [(len(data), max(0, (at - span.start_ns) // 1_000_000)) for _, at, data in chunks]
        own = {
            **ticket.head,
            **ended.attributes,
            attr.OUTCOME: ended.outcome.value,
            attr.ORDER: write_order(events),
            attr.UNPAUSED: write_order([e for e in ticket.unpaused if e != events[0]]),
            attr.OUTWAITED: ticket.outwaited or "",
            attr.CHUNKS: write_chunks(times),
        }
        payloads = dict(span.payloads)
        if response := ended.response or b"".join(data for _, _, data in chunks):
            payloads[attr.RESPONSE] = Payload.of(response)
        if ended.error:
            payloads[attr.ERROR] = Payload.of(ended.error)
        attributes = {**span.attributes, **self._storable(own)}
        return replace(
            span,
            end_ns=max(time.time_ns(), span.start_ns),
            error=_error_of(ended, attributes),
            attributes=attributes,
            payloads=payloads,
        )


class OpenCall(Ticket):
    """A call that is being recorded."""

    def __init__(self) -> None:
        self.span_id = new_id()
        self.under: Link | None = application_span()
        self.part: Part | None = None
        self.span: Span | None = None
        self.head: Attributes = {}
        self.events: list[int] = []
        self.outwaited = 0
        self.unpaused: list[int] = []
        self.chunks: list[tuple[int, int, bytes]] = []

    def report(self, delivery: Delivery) -> None:
        part = self.part
        if part is None or self.span is None:
            return
        if isinstance(delivery, bytes):
            self.chunks.append((part.next_event(self), time.time_ns(), delivery))
        elif isinstance(delivery, Opened):
            self.head = delivery.attributes
            self.events.append(part.next_event(self))
        else:
            part.guarded(lambda: part.end(self, delivery))


def _clean(attributes: Attributes) -> dict[str, Value]:
    """Without empty values, and without lone surrogates, which fail a whole OTLP batch."""
    return {
        name: value.encode(errors="backslashreplace").decode()
        if isinstance(value, str) and not value.isascii()
        else value
        for name, value in attributes.items()
        if value != ""
    }


def span_name(kind: Kind, attributes: Attributes) -> str:
    call = str(attributes.get(attr.CALL, ""))
    if kind == Kind.LLM:
        operation = API_BY_ID[call].operation if call in API_BY_ID else "chat"
        return f"{operation} {attributes.get(attr.MODEL, '')}".strip()
    if kind == Kind.TOOL:
        return f"execute_tool {call}"
    return f"checkpoint {call}" if kind == Kind.CHECKPOINT else call.partition("?")[0]


def _error_of(ended: Ended, attributes: Attributes) -> str | None:
    """Names no message: that is content, and lies in a payload."""
    status = attributes.get(attr.HTTP_STATUS)
    if isinstance(status, int) and status >= 400:
        return f"HTTP {status}"
    failed = ended.outcome == Outcome.ERROR or attributes.get(attr.TOOL_IS_ERROR)
    return "" if failed else None

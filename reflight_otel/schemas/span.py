"""The one type that every layer passes around."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol, TypeAlias

from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.payload import Payload

Value: TypeAlias = str | int | float | bool | Sequence[str | int | float | bool]
Attributes: TypeAlias = Mapping[str, Value]
SpanKind: TypeAlias = Literal["internal", "server", "client", "producer", "consumer"]


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    time_ns: int
    attributes: Attributes = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Link:
    trace_id: str
    span_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Span:
    """An OpenTelemetry span, with its payloads held apart from its other attributes."""

    trace_id: str
    span_id: str
    parent_span_id: str | None = None
    name: str
    span_kind: SpanKind = "internal"
    start_ns: int
    end_ns: int | None = None
    """None while the span is in flight, and for ever if its process died then."""
    error: str | None = None
    """The description of an error status, which may be empty. None when there is no error."""
    attributes: Attributes = field(default_factory=dict)
    """With each payload's SHA-256, but without its body or encoding."""
    payloads: Mapping[str, Payload] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    links: tuple[Link, ...] = ()
    resource: Attributes = field(default_factory=dict)
    """Empty on spans recorded here: the exporter adds the process's resource."""

    def text(self, key: str) -> str | None:
        value = self.attributes.get(key)
        return None if value is None else str(value)

    def integer(self, key: str) -> int | None:
        value = self.attributes.get(key)
        return value if isinstance(value, int) else None

    def json(self, key: str, default: Any) -> Any:
        """An attribute that holds JSON, or `default` if it is absent or of another type."""
        try:
            value = json.loads(self.text(key) or "")
        except (ValueError, RecursionError):
            return default
        return value if isinstance(value, type(default)) else default

    def data(self, payload: str) -> bytes:
        found = self.payloads.get(payload)
        return found.data if found else b""

    @property
    def run_id(self) -> str | None:
        """None on a span of another instrumentation."""
        return self.text(attr.RUN_ID)

    @property
    def kind(self) -> str | None:
        return self.text(attr.KIND)

    @property
    def part(self) -> str:
        return self.text(attr.PART) or attr.ROOT_PART

    @property
    def is_call(self) -> bool:
        return self.kind not in (None, Kind.RUN, Kind.PART)

    @property
    def duration_ms(self) -> float | None:
        return None if self.end_ns is None else (self.end_ns - self.start_ns) / 1e6


@dataclass(frozen=True)
class Recording:
    """The spans of one run, from the store, a file or a backend."""

    run_id: str
    spans: tuple[Span, ...]

    @cached_property
    def root(self) -> Span | None:
        return next((span for span in self.spans if span.kind == Kind.RUN), None)

    @cached_property
    def calls(self) -> tuple[Span, ...]:
        """By start order, so that a call's position here is its step.

        The recorder starts no two calls of a part in the same microsecond, so the order holds
        in backends that keep no more.
        """
        calls = (span for span in self.spans if span.is_call)
        return tuple(sorted(calls, key=lambda s: (s.start_ns, s.part, s.integer(attr.SEQ) or 0)))


class Sink(Protocol):
    """Takes spans on the agent's thread. Called from any thread; may raise `OSError`."""

    def start(self, span: Span) -> None: ...

    def end(self, span: Span) -> None: ...

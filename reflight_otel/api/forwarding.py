"""Passes a store's spans on to OTLP endpoints and to the application's providers."""

import atexit
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Final

from opentelemetry import context

from reflight_otel.capture import faults
from reflight_otel.capture.scope import entered
from reflight_otel.exporters import application, export_settings
from reflight_otel.exporters.destinations import Endpoint, Meters, Processors
from reflight_otel.exporters.export_settings import Limits
from reflight_otel.exporters.outbox import Destination, Outbox, Parcel
from reflight_otel.exporters.routes import Route, plan
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Span

_FORK_PATIENCE_S: Final = 2.0
_UNREACHABLE: Final = (
    "the run's root span cannot reach the application's TracerProvider, which has ended and has "
    "no OTLP exporter. Record with `recording()` or `opentelemetry-instrument`, and leave the "
    "provider's shutdown to the exit."
)


class Forwarder:
    """Never raises and, until `close`, never waits. With nowhere to send, it starts nothing."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._watched: list[Any] = []
        self._shut_down: list[Any] = []
        self._provider = self._meters = None
        self._route = Route()
        self.after_fork()

    def after_fork(self) -> None:
        """What is queued is the parent's to send."""
        self._outboxes: dict[Hashable, Outbox] = {}
        self._seen: object = None
        self._counted: dict[str, str] = {}
        self._followed: list[str] = []
        self._put_off: list[Callable[[], Any]] = []
        self._held: dict[int, list[Outbox]] = {}
        self._has_closed = False

    def start(self, span: Span) -> None:
        with _harmless():
            self._look_around(again=not span.is_call)
            if span.kind == Kind.LLM and (scope := application.model_call_counter()):
                self._counted[span.span_id] = scope
            # Now, since a thread cannot be started once the interpreter is ending.
            list(self._ways(self._route, Parcel(span)))

    def end(self, span: Span) -> None:
        with _harmless():
            counted_by = self._counted.pop(span.span_id, None)
            self._look_around(again=False)
            route = self._route
            if span.kind == Kind.RUN:
                followed, self._followed = self._followed, []
                for text in followed:
                    route = route.following(text)
                if route.unreachable and not (route.processors or route.direct):
                    faults.say_once(_UNREACHABLE)
            parcel = Parcel(replace(span, resource=route.resource), route.content, counted_by)
            for outbox, addressed in self._ways(route, parcel):
                outbox.put(addressed)

    def is_backed_up(self) -> bool:
        return any(outbox.is_backed_up() for outbox in list(self._outboxes.values()))

    def backends(self) -> str:
        with _harmless():
            return self._route.to_text()
        return ""

    def follow(self, backends: str) -> None:
        self._followed.append(backends)

    def close(self) -> None:
        outboxes, self._outboxes, self._has_closed = self._outboxes, {}, True
        for outbox in outboxes.values():
            outbox.begin_closing()
        for outbox in outboxes.values():
            outbox.close()
        while self._put_off:
            with _harmless():
                self._put_off.pop()()

    def before_fork(self) -> None:
        self._held[threading.get_ident()] = [
            outbox
            for outbox in list(self._outboxes.values())
            if outbox.no_fork.acquire(timeout=_FORK_PATIENCE_S)
        ]

    def after_fork_in_parent(self) -> None:
        for outbox in self._held.pop(threading.get_ident(), ()):
            outbox.no_fork.release()

    def _ways(self, route: Route, parcel: Parcel) -> Iterator[tuple[Outbox, Parcel]]:
        for target in route.direct:
            # The other instrumentation's count matters only where its span goes too.
            counted_by = parcel.counted_by if route.is_shared(target) else None
            outbox = self._outbox(target, partial(Endpoint, target))
            yield outbox, parcel._replace(counted_by=counted_by)
        if route.processors:
            make = partial(Processors, self._provider, route.processors)
            yield self._outbox(tuple(map(id, route.processors)), make), parcel
        if self._meters and parcel.span.kind == Kind.LLM:
            yield self._outbox(id(self._meters), partial(Meters, self._meters)), parcel

    def _outbox(self, key: Hashable, make: Callable[[], Destination]) -> Outbox:
        if key not in self._outboxes:
            self._outboxes[key] = Outbox(make(), Limits.from_environment(), faults.say, _unobserved)
        return self._outboxes[key]

    def _look_around(self, *, again: bool) -> None:
        """Providers may be set up, and variables loaded, at any time."""
        provider, meters = application.tracer_provider(), application.meter_provider()
        seen = (provider, application.processors_of(provider), meters, len(self._shut_down))
        if seen == self._seen and not again:
            return
        self._seen, self._route, self._provider, self._meters = seen, Route(), provider, meters
        store_other_spans(self._layout)
        if provider and provider not in self._watched:
            self._watched.append(provider)
            active = provider._active_span_processor
            application.intercept(active, "force_flush", self._after_draining)
            application.intercept(active, "shutdown", partial(self._shut_down_last, provider))
        if meters and meters not in self._watched:
            self._watched.append(meters)
            application.intercept(meters, "force_flush", self._after_draining)
            application.intercept(meters, "shutdown", self._after_draining)
            atexit.register(self._drain)  # Runs before the provider's own handler, which is older.
        self._route = plan(provider, self._layout, is_shut_down=provider in self._shut_down)

    def _drain(self) -> None:
        outboxes, since = list(self._outboxes.values()), time.monotonic()
        if not any(outbox.owns_this_thread() for outbox in outboxes):
            for outbox in outboxes:
                outbox.drain(since)

    def _after_draining(self, call: Callable[[], Any]) -> Any:
        self._drain()
        return call()

    def _shut_down_last(self, provider: Any, shut_down: Callable[[], Any]) -> None:
        """At exit the provider's handler runs before ours, which has yet to seal the run."""
        if not (threading.main_thread().is_alive() or self._has_closed):
            self._put_off.append(shut_down)
            return
        self._drain()
        self._shut_down.append(provider)
        shut_down()


def store_other_spans(layout: Layout) -> None:
    if "reflight" in export_settings.exporter_names():
        with _harmless(), entered(None):
            from reflight_otel.api.span_exporter import attach_exporter

            attach_exporter(layout)


@contextmanager
def _unobserved() -> Iterator[None]:
    """Neither our seams nor other instrumentations record the export itself."""
    token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
    with entered(None):
        yield
    context.detach(token)


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, ReflightError) else faults.describe(error)
        faults.say_once(f"{cause}. Spans are not exported; the local recording is not affected.")

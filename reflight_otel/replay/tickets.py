"""A recorded answer on its way to the program."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

from reflight_otel.capture.flow import Flow
from reflight_otel.capture.policy import Call, Delivery, Ended, Ticket
from reflight_otel.replay.explain import Divergence, named
from reflight_otel.replay.index import Recorded
from reflight_otel.replay.timeline import Timeline
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Outcome

_POLL = 0.02
_MARGIN = 0.25


class Matched(Ticket):
    def __init__(self, recorded: Recorded, call: Call, timeline: Timeline) -> None:
        self.span_id = recorded.span.span_id
        self.label = f"s{recorded.span.integer(attr.SEQ)}"
        self._recorded = recorded
        self._call = call
        self._timeline = timeline
        self._over = False

    def _finish(self) -> None:
        self._over = True
        self._timeline.released(self._recorded.events[-1], self._call.lane)
        self._timeline.drop(self._recorded)


class RunLive(Matched):
    """A recorded tool call whose body runs again. The calls that it makes are still matched."""

    def __init__(
        self,
        recorded: Recorded,
        call: Call,
        timeline: Timeline,
        on_end: Callable[[Recorded, Ended], None],
    ) -> None:
        super().__init__(recorded, call, timeline)
        self._on_end = on_end
        self._chunks: list[bytes] = []
        timeline.hold(self)
        for event in recorded.events[1:-1]:
            timeline.released(event, call.lane)

    def report(self, delivery: Delivery) -> None:
        if isinstance(delivery, bytes):
            self._chunks.append(delivery)
        elif isinstance(delivery, Ended) and not self._over:
            response = b"".join((*self._chunks, delivery.response))
            self._on_end(self._recorded, replace(delivery, response=response))
            self._timeline.let_go(self)
            self._finish()


class Served(Matched):
    served = True

    def __init__(
        self,
        recorded: Recorded,
        call: Call,
        timeline: Timeline,
        *,
        on_missing: Callable[[Recorded | None], None],
        stop: Callable[[Divergence], NoReturn],
        in_order: bool = True,
    ) -> None:
        """`on_missing` follows each wait, with the earlier call that never came, if any."""
        super().__init__(recorded, call, timeline)
        self._on_missing = on_missing
        self._stop = stop
        self._in_order = in_order
        self._deliveries = recorded.deliveries()
        held_ms = recorded.span.integer(attr.OUTWAITED)
        self._held_until = time.monotonic() + held_ms / 1000 + _MARGIN if held_ms else 0.0
        self._events = iter(recorded.events[1:])

    def substitute(self, deliveries: Iterator[Delivery]) -> None:
        self._deliveries = deliveries

    async def next(self, flow: Flow) -> Delivery:
        delivery = next(self._deliveries)
        ends = isinstance(delivery, Ended)
        event = self._recorded.events[-1] if ends else next(self._events, self._recorded.events[-1])
        unanswered = isinstance(delivery, Ended) and delivery.outcome in _UNANSWERED
        if unanswered and self._recorded.outcome:
            await self._await_cancellation(flow)
        if ends and self._held_until:
            await self._let_the_timer_win(flow)
        if self._in_order:
            self._on_missing(await self._timeline.turn(event, self._call.lane, flow))
        if unanswered:
            self._diverge(f"the recording ends during {named(self._recorded)}", at_end=True)
        if ends:
            self._finish()
        else:
            self._timeline.released(event, self._call.lane)
        return delivery

    async def _let_the_timer_win(self, flow: Flow) -> None:
        self._timeline.hold(self)
        try:
            while time.monotonic() < self._held_until:
                await flow.sleep(_POLL)
                self._on_missing(None)
        finally:
            self._timeline.let_go(self)

    async def _await_cancellation(self, flow: Flow) -> NoReturn:
        """The program gave up here when it was recorded, so it should now; its timer is real."""
        if not flow.blocks or threading.current_thread() is not threading.main_thread():
            seconds = self._timeline.seconds_to(self._recorded.events[-1])
            deadline = time.monotonic() + seconds + self._timeline.patience
            self._timeline.arrived(self._call.lane)
            while time.monotonic() < deadline:
                await flow.sleep(_POLL)
                self._on_missing(None)
        verb = "cancelled it" if self._recorded.outcome == Outcome.CANCELLED else "stopped reading"
        self._diverge(
            f"the program waits for more of the answer to {named(self._recorded)}, "
            f"but when it was recorded it {verb} here",
            at_end=self._timeline.cut_short,
        )

    def _diverge(self, reason: str, *, at_end: bool) -> NoReturn:
        step, site = self._recorded.step, self._call.site
        self._stop(Divergence(reason=reason, step=step, site=site, end_of_recording=at_end))

    def report(self, delivery: Delivery) -> None:
        if not self._over:
            self._finish()


_UNANSWERED = (Outcome.CLOSED, Outcome.CANCELLED)

"""Releases answers in the recorded order, without the recorded waiting.

Waiters poll the board. That one mechanism serves threads, any event loop, and other processes.
"""

import math
import threading
import time
from dataclasses import dataclass

from reflight_otel.capture.flow import Flow, running_loop
from reflight_otel.capture.lanes import Lane
from reflight_otel.replay.board import Board
from reflight_otel.replay.index import Index, Recorded
from reflight_otel.replay.naps import Naps
from reflight_otel.replay.options import patience
from reflight_otel.replay.settle import until_quiet
from reflight_otel.schemas.attributes import Outcome

_POLL = 0.0005
_SLOWEST_POLL = 0.02
_LONGEST_HEAD_START = 0.25
_HEAD_START_ACROSS_PROCESSES = 0.05
_WAIT_ON_A_BLOCKED_LOOP = 0.05
_QUIET_WAIT, _QUIET_WAIT_FOR_A_CONSUMER = 0.2, 2.0


@dataclass(slots=True)
class _Release:
    lane: Lane
    event: int
    at: float
    returned: bool = False
    """The lane has since come back for more, so it has dealt with this."""


class Timeline:
    def __init__(self, index: Index, board: Board, *, strict: bool) -> None:
        self.patience = patience()
        self.cut_short = index.cut_short
        self._held: set[object] = set()
        self._index = index
        self._board = board
        self._strict = strict
        self._waiting: dict[int, int] = {}
        self._naps = Naps()
        self._last: _Release | None = None
        for call in index.calls:
            # These endings were the program's doing, at a moment that nothing can repeat.
            if call.outcome in (Outcome.CLOSED, Outcome.CANCELLED):
                board.mark(call.events[-1])

    def hold(self, reason: object) -> None:
        """Stop the clock for something that may take any time: a live tool, or a debugger."""
        self._held.add(reason)

    def let_go(self, reason: object) -> None:
        self._held.discard(reason)

    def seconds_to(self, event: int) -> float:
        return self._gap(-1, event)

    def drop(self, call: Recorded) -> None:
        for event in call.events:
            self._board.mark(event)
        self._wake_next()

    def started(self, call: Recorded, lane: Lane) -> None:
        self.arrived(lane)
        self._board.mark(call.events[0])
        self._wake_next()

    def _wake_next(self) -> None:
        if self._naps and (due := self._board.next_due()) < len(self._index.events):
            self._naps.wake(due, at_once=self._index.events[due].unpaused)

    def released(self, event: int, lane: Lane) -> None:
        self._last = _Release(lane, event, time.monotonic())
        self._board.mark(event)
        self._wake_next()

    def arrived(self, lane: Lane) -> None:
        if (last := self._last) and last.lane is lane:
            last.returned = True

    async def turn(self, event: int, lane: Lane, flow: Flow) -> Recorded | None:
        """Wait until `event` is due. Returns the call that should have come first, and did not."""
        self.arrived(lane)
        last = self._last
        alone = last and last.lane is lane and last.event >= event - 2
        is_due = not self._strict or self._board.next_due() >= event
        if alone and is_due and self._follows_itself(event):
            return None
        self._waiting[event] = threading.get_ident() if flow.blocks else 0
        try:
            if not self._strict:
                await self._among_those_waiting(event, lane, flow)
                return None
            missing = await self._after_predecessors(event, lane, flow)
            if missing is None and not self._index.events[event].unpaused:
                await self._settle(event, lane, flow)
            return missing
        finally:
            self._waiting.pop(event, None)

    def _follows_itself(self, event: int) -> bool:
        events = self._index.events
        same_process = event < 2 or events[event - 2].call.span.part == events[event].call.span.part
        return same_process and events[event - 1].call is events[event].call

    async def _after_predecessors(self, event: int, lane: Lane, flow: Flow) -> Recorded | None:
        call = self._index.events[event].call
        blocks_a_loop = flow.blocks and running_loop() is not None
        seen, since = -1, 0.0
        while (due := self._board.next_due()) < event and not self._board.stopped:
            awaited = self._index.events[due].call
            # A call made inside a live tool must not be kept waiting by that very tool.
            if due != seen or (self._held and not call.within):
                seen, since = due, time.monotonic()
            waited = time.monotonic() - since
            own_lane = awaited.span.part == call.span.part and awaited.lane == call.lane
            if own_lane and self._cannot_come(awaited, call, lane, flow):
                return awaited
            if blocks_a_loop and not own_lane and waited > _WAIT_ON_A_BLOCKED_LOOP:
                return None  # The tasks that would have to go first cannot run until this returns.
            if waited > self.patience + 2 * self._gap(due - 1, due):
                return awaited
            await self._naps.take(event, min(_POLL * (event - due), _SLOWEST_POLL), flow)
        return None

    def _cannot_come(self, awaited: Recorded, call: Recorded, lane: Lane, flow: Flow) -> bool:
        """A plain sequential program that is waiting here will make no other call."""
        if self._board.is_taken(awaited.step) or self._index.several_processes:
            return False
        overlapped = awaited.events[-1] > call.events[0]
        alone = lane.path == call.lane and not overlapped and lane.is_on_this_thread()
        return alone and (flow.blocks or lane.path != "")

    async def _among_those_waiting(self, event: int, lane: Lane, flow: Flow) -> None:
        await self._settle(event, lane, flow)
        while min(list(self._waiting), default=event) < event and not self._board.stopped:
            if flow.blocks and running_loop():
                return
            while min(list(self._waiting), default=event) < event and not self._board.stopped:
                await flow.sleep(_POLL)
            await self._settle(event, lane, flow)

    async def _settle(self, event: int, lane: Lane, flow: Flow) -> None:
        """Give whoever got the previous answer the head start that it had in the recording."""
        events = self._index.events
        part = events[event].call.span.part
        if any(earlier.call.span.part != part for earlier in events[max(0, event - 2) : event]):
            await flow.sleep(min(self._gap(event - 2, event), _HEAD_START_ACROSS_PROCESSES))
        last = self._last
        rival = last if last and last.lane is not lane and lane.born < last.at else None
        if rival and not (flow.blocks and running_loop()):
            gap = self._gap(rival.event, event)
            while not (rival.returned or rival.lane.done()):
                # Only a lane that sleeps is sure to move on by itself, and worth a long wait.
                waited = time.monotonic() - rival.at
                if waited > gap or (waited > _LONGEST_HEAD_START and not rival.lane.is_asleep()):
                    break
                await flow.sleep(_POLL)
        busy = rival and not (rival.returned or rival.lane.done())
        waiting = set(self._waiting.copy().values())
        await until_quiet(flow, waiting, _QUIET_WAIT_FOR_A_CONSUMER if busy else _QUIET_WAIT)

    def _gap(self, earlier: int, later: int) -> float:
        events = self._index.events
        gap = events[later].seconds - (events[earlier].seconds if earlier >= 0 else 0)
        return max(0.0, gap) if math.isfinite(gap) else 0.0

"""The policy that serves the start of a recording, then goes live, and records all of it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from reflight_otel.capture.flow import Flow
from reflight_otel.capture.lanes import Lane
from reflight_otel.capture.policy import Call, Drawn, DrawSite, Ended, Escape, Ticket
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.redaction.rules import Rule
from reflight_otel.capture.relay import Relay
from reflight_otel.replay import explain
from reflight_otel.replay.edits import edited
from reflight_otel.replay.index import Recorded
from reflight_otel.replay.replayer import Replayer
from reflight_otel.replay.tickets import Served
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind

_OF_THE_REQUEST = (
    attr.MODEL,
    attr.HTTP_METHOD,
    attr.HTTP_URL,
    attr.HTTP_REQUEST_TYPE,
    attr.WATCHED_TOOLS,
    attr.TOOL_CAPTURE,
    attr.TOOL_CALL_ID,
)


class Fork:
    may_go_live = True
    offline = False

    def __init__(self, replayer: Replayer, recorder: Recorder) -> None:
        self.index = replayer.index
        self.recorder = recorder
        self._replayer = replayer
        self._board = replayer.board
        self._at = replayer.options.at
        self._results = dict(replayer.options.results)
        self._recorded_id: dict[str | None, str | None] = {}
        """For each tool that runs again, the span id that it had."""
        unfinished = (call.step for call in self.index.calls if call.outcome is None)
        self._cut(min([*unfinished, self.index.steps if self._at is None else self._at]))

    @property
    def serving(self) -> bool:
        return not self._board.live

    def use_rules(self, given: Iterable[Rule]) -> None:
        self._replayer.use_rules(given)
        self.recorder.run.use(self._replayer.matcher.redactor)

    def _cut(self, step: int) -> None:
        """Nothing from this step on is served, or waited for."""
        for call in self.index.calls:
            if call.step >= step:
                self._board.withhold(call.step)
                self._replayer.timeline.drop(call)

    async def begin(self, call: Call, flow: Flow) -> Ticket:
        self._replayer.check()
        as_recorded = replace(call, within=self._recorded_id.get(call.within, call.within))
        recorded = self._replayer.matcher.take(as_recorded)
        if recorded is None:
            self._unmatched(as_recorded)
        elif await self._is_still_due(recorded, call, flow):
            return await self._repeat(recorded, call, flow)
        if self.serving:
            self._board.go_live()
        return await self.recorder.begin(call, flow)

    def _unmatched(self, call: Call) -> None:
        """Other lanes may still have earlier steps to be served, after this one goes live."""
        matcher = self._replayer.matcher
        unused = [recorded for recorded in matcher.unused() if recorded.within == call.within]
        if self._at is not None:
            if any(recorded.lane == call.lane.path for recorded in unused):
                self._replayer.stop(explain.mismatch(call, matcher, self.index.steps))
        elif unused and self.serving:
            divergence = explain.mismatch(call, matcher, self.index.steps)
            self._board.log("fork", str(divergence).replace("replay diverged", "went live", 1))
            self._cut(divergence.step or 0)

    async def _is_still_due(self, recorded: Recorded, call: Call, flow: Flow) -> bool:
        """False if an earlier call never came, which is where the program left the recording."""
        missing = await self._replayer.timeline.turn(recorded.events[0], call.lane, flow)
        if missing is None:
            return not self._board.is_withheld(recorded.step)
        divergence = explain.never_came(missing, recorded, call.site, taken=False)
        if self._at is not None:
            self._replayer.stop(divergence)
        self._board.log("fork", str(divergence).replace("replay diverged", "went live", 1))
        self._cut(min(missing.step, recorded.step))
        return False

    async def _repeat(self, recorded: Recorded, call: Call, flow: Flow) -> Ticket:
        # To reach a step inside a tool, the tool has to run again.
        runs_live = recorded.step not in self._results and any(
            self._board.is_withheld(inner.step) or inner.step in self._results
            for inner in recorded.nested
        )
        source = await self._replayer.accept(recorded, call, flow, runs_live=runs_live)
        if runs_live:
            ticket = self.recorder.start(call)
            self._recorded_id[ticket.span_id] = recorded.span.span_id
            return Relay(source, ticket)
        ticket = self.recorder.start(replace(call, attributes={**call.attributes, attr.SERVED: 1}))
        if recorded.step in self._results and isinstance(source, Served):
            source.substitute(edited(recorded, self._results[recorded.step]))
        else:
            copy_nested(self.recorder, recorded, ticket)
        return Relay(source, ticket)

    def infer(self, call: Call, ended: Ended) -> None:
        self.recorder.infer(call, ended)

    def draw(self, site: DrawSite, lane: Lane, take: Callable[[], Drawn]) -> Drawn | None:
        served = self._replayer.draw(site, lane, take) if self.serving else None
        return self.recorder.draw(site, lane, take if served is None else lambda: served)

    def escape(self, escape: Escape) -> None:
        self.recorder.escape(escape)

    def note(self, message: str) -> None:
        self.recorder.note(message)

    def fail(self, message: str) -> None:
        (self._replayer if self.serving else self.recorder).fail(message)

    def set_final_text(self, text: str) -> None:
        self.recorder.set_final_text(text)


def copy_nested(recorder: Recorder, outer: Recorded, into: Ticket) -> None:
    """So that the fork is a complete run, which can itself be forked inside this tool."""
    for inner in (inner for inner in outer.nested if inner.within == outer.span.span_id):
        span = inner.span
        kept = {name: span.attributes[name] for name in _OF_THE_REQUEST if name in span.attributes}
        copy = recorder.start(
            Call(
                kind=Kind(inner.kind),
                name=inner.name,
                body=span.data(attr.REQUEST),
                attributes={**kept, attr.SERVED: 1},
                lane=Lane(inner.lane),
                within=into.span_id,
                site=span.text(attr.SITE),
            )
        )
        copy_nested(recorder, inner, copy)
        for delivery in inner.deliveries():
            copy.report(delivery)

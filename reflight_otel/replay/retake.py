"""The policy that replays a recording, and records what happens this time as a new run."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from reflight_otel.capture import codec
from reflight_otel.capture.flow import Flow
from reflight_otel.capture.lanes import Lane
from reflight_otel.capture.policy import Call, Drawn, DrawSite, Ended, Escape, Ticket
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.redaction.rules import Rule
from reflight_otel.capture.relay import Relay
from reflight_otel.capture.run import Ending
from reflight_otel.replay.fork import copy_nested
from reflight_otel.replay.replayer import Replayer
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import RunStatus
from reflight_otel.schemas.errors import GovernorKill


class Retake:
    """Unlike a fork it never goes live: a call that the recording lacks is a divergence."""

    serving = offline = True

    def __init__(self, replayer: Replayer, recorder: Recorder) -> None:
        self.index = replayer.index
        self.recorder = recorder
        self.may_go_live = replayer.may_go_live
        self._replayer = replayer
        self._by_id = {call.span.span_id: call for call in self.index.calls}
        self._recorded_id: dict[str | None, str | None] = {None: None}
        """For each tool that runs again, the span id that it had."""

    def use_rules(self, given: Iterable[Rule]) -> None:
        self._replayer.use_rules(given)
        self.recorder.run.use(self._replayer.matcher.redactor)

    async def begin(self, call: Call, flow: Flow) -> Ticket:
        if call.within not in self._recorded_id:  # The tool runs in a parent process.
            self._recorded_id.update(self._replayer.board.entries("retaken"))
        as_recorded = replace(call, within=self._recorded_id.get(call.within, call.within))
        try:
            source = await self._replayer.begin(as_recorded, flow)
        except GovernorKill as kill:
            self.recorder.kill = kill
            self.recorder.run.forced = Ending(
                status=RunStatus.KILLED, error=codec.encode(kill).data
            )
            raise
        if not source.served:
            ticket = self.recorder.start(call)
            self._recorded_id[ticket.span_id] = source.span_id
            self._replayer.board.log("retaken", [ticket.span_id, source.span_id])
            relay = Relay(source, ticket)
            relay.label = source.label or ticket.label  # The recorded draws are kept by it.
            return relay
        ticket = self.recorder.start(replace(call, attributes={**call.attributes, attr.SERVED: 1}))
        copy_nested(self.recorder, self._by_id[source.span_id or ""], ticket)
        return Relay(source, ticket)

    def infer(self, call: Call, ended: Ended) -> None:
        self.recorder.infer(call, ended)

    def draw(self, site: DrawSite, lane: Lane, take: Callable[[], Drawn]) -> Drawn | None:
        served = self._replayer.draw(site, lane, take)
        return self.recorder.draw(site, lane, take if served is None else lambda: served)

    def escape(self, escape: Escape) -> None:
        if escape.kind not in ("file", "database"):  # Those are what the workspace is for.
            self._replayer.escape(escape)
        if escape.kind == "tool":
            self.recorder.escape(escape)

    def note(self, message: str) -> None:
        self.recorder.note(message)

    def fail(self, message: str) -> None:
        self._replayer.fail(message)

    def set_final_text(self, text: str) -> None:
        self.recorder.set_final_text(text)

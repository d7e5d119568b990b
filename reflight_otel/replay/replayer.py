"""The policy that answers every call from a recording, and stops at anything else."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import NoReturn

from reflight_otel.capture import escapes
from reflight_otel.capture.flow import Flow
from reflight_otel.capture.lanes import Lane
from reflight_otel.capture.policy import Call, Drawn, DrawSite, Ended, Escape, Ticket
from reflight_otel.capture.redaction.redactor import Redactor, for_replay
from reflight_otel.capture.redaction.rules import Rule
from reflight_otel.capture.settings import Settings
from reflight_otel.capture.usercode import calling_site
from reflight_otel.replay import explain
from reflight_otel.replay.board import Board
from reflight_otel.replay.databases import state_of
from reflight_otel.replay.draws import Draws
from reflight_otel.replay.explain import Divergence
from reflight_otel.replay.index import Index, Recorded
from reflight_otel.replay.matching import Matcher
from reflight_otel.replay.options import Match, Options, allows
from reflight_otel.replay.tickets import RunLive, Served
from reflight_otel.replay.timeline import Timeline
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Capture, Kind
from reflight_otel.schemas.errors import GovernorKill, ReplayRefused
from reflight_otel.schemas.span import Recording

_BY_FUNCTION = (Capture.DECORATOR, Capture.NAMED, Capture.DISCOVERED)


def redactor_for(recording: Recording, given: Iterable[Rule]) -> Redactor:
    """Raises `ReplayRefused` if the run was recorded with a rule that is not given."""
    settings = recording.root.json(attr.RUN_SETTINGS, {}) if recording.root else {}
    return for_replay(settings.get("redact"), given)


class Replayer:
    serving = offline = True

    def __init__(self, index: Index, board: Board, options: Options, settings: Settings) -> None:
        self.index = index
        self.board = board
        self.options = options
        self.may_go_live = options.live_tools
        self.matcher = Matcher(index, board, settings.volatile)
        self.timeline = Timeline(index, board, strict=options.match == Match.STRICT)
        self.on_stop: Callable[[], None] | None = None
        """Called each time a divergence is raised."""
        self.on_step: Callable[[Recorded, Call], None] | None = None
        self._draws = Draws(index.recording)
        self._lacks_rules: str | None = None
        self.use_rules(settings.redact)
        self._logged: set[tuple[str, str]] = set()
        self._functions = {
            call.name
            for call in index.calls
            if call.span.text(attr.TOOL_CAPTURE) in _BY_FUNCTION and not call.within
        }

    def use_rules(self, given: Iterable[Rule]) -> None:
        """A missing rule stops only the first call: a `recording()` block may yet give it."""
        try:
            self.matcher.redactor = redactor_for(self.index.recording, given)
            self._lacks_rules = None
        except ReplayRefused as refusal:
            self._lacks_rules = str(refusal)

    def stop(self, divergence: Divergence) -> NoReturn:
        """Latch the divergence, since SDKs and agents swallow exceptions, and raise it."""
        self.board.stop({**asdict(divergence), "reason": self._masked(divergence.reason)})
        self._raise_latched()

    def _raise_latched(self) -> NoReturn:
        if self.on_stop:
            self.on_stop()
        raise Divergence(**self.board.entries("stop")[0]).error()

    def check(self) -> None:
        if self.board.stopped:
            self._raise_latched()
        if self._lacks_rules:
            self.fail(self._lacks_rules)

    def _masked(self, text: str) -> str:
        return self.matcher.redactor.text(text)

    async def begin(self, call: Call, flow: Flow) -> Ticket:
        self.check()
        call = self.matcher.masked(call)
        recorded = self.matcher.take(call)
        if recorded is None:
            return self._unmatched(call)
        runs_live = self.options.live_tools and call.kind == Kind.TOOL
        return await self.accept(recorded, call, flow, runs_live=runs_live)

    async def accept(
        self, recorded: Recorded, call: Call, flow: Flow, *, runs_live: bool
    ) -> Ticket:
        """Go on with a call that has been matched."""
        self._check_tools_are_watched(recorded, call)
        self._witness(recorded)
        if self.on_step:
            self.on_step(recorded, call)
        if runs_live:
            missing = await self.timeline.turn(recorded.events[0], call.lane, flow)
            self._after_waiting(missing, recorded, call)
            self.timeline.started(recorded, call.lane)
            return RunLive(recorded, call, self.timeline, self._witness_end)
        for inner in recorded.nested:
            if not self.board.is_taken(inner.step):
                self.board.take(inner.step)
            self.timeline.drop(inner)
        self.timeline.started(recorded, call.lane)
        return self.serve(recorded, call)

    def serve(self, recorded: Recorded, call: Call, *, in_order: bool = True) -> Served:
        if lossy := recorded.span.text(attr.TOOL_LOSSY):
            self.note(f"the result of tool {recorded.name} holds only a stand-in for {lossy}")
        if masked := recorded.span.integer(attr.MASKED):
            self.board.log("masked", masked)
        return Served(
            recorded,
            call,
            self.timeline,
            on_missing=lambda missing: self._after_waiting(missing, recorded, call),
            stop=self.stop,
            in_order=in_order,
        )

    def _witness(self, recorded: Recorded) -> None:
        if self.options.witness:
            self.board.log("made", recorded.step)

    def _witness_end(self, recorded: Recorded, ended: Ended) -> None:
        if self.options.witness:
            texts = {
                name: self.matcher.redactor.value(data).decode(errors="replace")
                for name, data in ((attr.RESPONSE, ended.response), (attr.ERROR, ended.error))
                if data
            }
            attributes = {**ended.attributes, attr.OUTCOME: ended.outcome}
            self.board.log("ran", {"step": recorded.step, "texts": texts, "attributes": attributes})

    def _after_waiting(self, missing: Recorded | None, recorded: Recorded, call: Call) -> None:
        self.check()
        if missing:
            taken = self.board.is_taken(missing.step)
            self.stop(explain.never_came(missing, recorded, call.site, taken))

    def _unmatched(self, call: Call) -> Ticket:
        if self.options.match == Match.LOOKUP and (again := self.matcher.again(call)):
            self._witness(again)
            if not (self.options.live_tools and call.kind == Kind.TOOL):
                return self.serve(again, call, in_order=False)
            return RunLive(again, call, self.timeline, self._witness_end)
        if self._may_run_unrecorded(call):
            return Ticket()
        if (kill := self.index.kill) and not self.matcher.unused():
            self._log_once("killed", kill.rule)
            if self.on_stop:
                self.on_stop()
            raise GovernorKill(str(kill), kill.rule)
        if self.index.cut_short and not self.matcher.unused():
            reason = f"the recording ends before {explain.named(call)}"
            step = self.index.steps
            self.stop(Divergence(reason=reason, step=step, site=call.site, end_of_recording=True))
        self.stop(explain.mismatch(call, self.matcher, self.index.steps))

    def _may_run_unrecorded(self, call: Call) -> bool:
        """A tool that the recording missed, a seam now sees, and the user allows."""
        allowed = self.options.live_tools or allows(self.options.allow_tools, call.name)
        return allowed and any(
            span.text(attr.TOOL_CAPTURE) == Capture.INFERRED
            and (span.kind, span.text(attr.CALL)) == (call.kind, call.name)
            for span in self.index.recording.calls
        )

    def _check_tools_are_watched(self, recorded: Recorded, call: Call) -> None:
        """An answer that asks for a tool must not be served if that tool would then run."""
        now = call.attributes.get(attr.WATCHED_TOOLS, "[]")
        if now == recorded.span.attributes.get(attr.WATCHED_TOOLS, "[]") or self.options.live_tools:
            return
        before = set(map(str, recorded.span.json(attr.WATCHED_TOOLS, [])))
        if lost := sorted((before - set(json.loads(str(now)))) & self._functions):
            reason = (
                f"the function of tool {lost[0]} was caught when this was recorded, but cannot be "
                "told now, so it would run for real. Name it with --tool module:function"
            )
            self.stop(Divergence(reason=reason, step=recorded.step, site=call.site))

    def infer(self, call: Call, ended: Ended) -> None:
        pass

    def draw(self, site: DrawSite, lane: Lane, take: Callable[[], Drawn]) -> Drawn | None:
        return self._draws.next(site, lane, take)

    def escape(self, escape: Escape) -> None:
        if escape.kind == "file":
            self._log_once("file", escape.target)
        elif escape.kind == "database":
            if ("database", path := escape.aliases[0]) not in self._logged:
                self._logged.add(("database", path))
                self.board.log("database", [self._masked(escape.target), path, state_of(path)])
        elif escape.kind == "tool" and self._may_run_unasked(escape.target):
            self._log_once("unasked", f"{escapes.what_happened(escape)}, so it ran for real")
        elif escape.kind == "tool" or not self._allows(escape):
            reason = f"{escapes.what_happened(escape)}. {escapes.remedy(escape)}"
            step = next((call.step for call in self.matcher.unused()), self.index.steps)
            self.stop(Divergence(reason=reason, step=step, site=escape.site))

    def _may_run_unasked(self, name: str) -> bool:
        """As often as the recorded run did. One that was never sealed does not say."""
        self.check()
        root = self.index.recording.root
        if self.options.live_tools or allows(self.options.allow_tools, name):
            return True
        if root is None or root.end_ns is None:
            return True
        recorded = root.json(attr.RUN_OTHER_USES, {}).get(name)
        return isinstance(recorded, int) and self.board.tally("other_use", name) <= recorded

    def _allows(self, escape: Escape) -> bool:
        if escape.kind == "subprocess":
            return allows(self.options.allow_subprocess, escape.target)
        names = [name for t in (escape.target, *escape.aliases) for name in (t, escapes.host_of(t))]
        hosts = self.options.allow_network
        if escape.target == escapes.host_of(escape.target):  # A look-up names no port.
            hosts += tuple(map(escapes.host_of, hosts))
        return allows(hosts, *names)

    def note(self, message: str) -> None:
        self._log_once("note", message)

    def _log_once(self, kind: str, text: str) -> None:
        if (kind, text) not in self._logged:
            self._logged.add((kind, text))
            self.board.log(kind, self._masked(text))

    def fail(self, message: str) -> None:
        self.stop(Divergence(reason=message, site=calling_site()))

    def set_final_text(self, text: str) -> None:
        self.board.log("final_text", self._masked(text))

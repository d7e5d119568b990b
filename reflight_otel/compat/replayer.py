"""`replay()`"""

import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from reflight_otel.api.contexts import StrPath, handle_of
from reflight_otel.api.replays import Replay, in_words
from reflight_otel.capture import faults
from reflight_otel.capture.flow import ASYNC, Flow
from reflight_otel.capture.policy import Call
from reflight_otel.capture.redaction.redactor import for_replay
from reflight_otel.capture.redaction.rules import Rule
from reflight_otel.capture.scope import Scope
from reflight_otel.capture.settings import Settings
from reflight_otel.compat import clients, folders
from reflight_otel.compat.recorder import RETRIES
from reflight_otel.compat.redact import rules_of
from reflight_otel.compat.session import Session
from reflight_otel.exporters.events import HASHED, SOURCE, Event, events_of, steps_by_seq
from reflight_otel.instrument import watches
from reflight_otel.providers import wire
from reflight_otel.replay import replayer as engine
from reflight_otel.replay.explain import Divergence, named
from reflight_otel.replay.index import Recorded
from reflight_otel.replay.options import Match, Options
from reflight_otel.replay.stepper import Stepper
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Capture, Kind
from reflight_otel.schemas.errors import ReplayRefused
from reflight_otel.schemas.span import Recording

_SDK_RETRIES = 2


def prepared(recording: Recording, options: Options, allow_tools: Sequence[str]) -> Replay:
    """A tool whose result the model never got is taken for structured output, with no body."""
    allowed = {allow_tools} if isinstance(allow_tools, str) else set(allow_tools)
    answered, unanswered = set[str](), set[str]()
    for span in (span for span in recording.calls if span.kind == Kind.TOOL):
        name = span.text(attr.CALL) or ""
        if span.text(attr.TOOL_CAPTURE) != Capture.INFERRED:
            watches.expect(name)  # `execute` serves it without being given its function.
        elif not span.text(attr.WITHIN):
            (answered if span.data(attr.RESPONSE) else unanswered).add(name)
    if outside := sorted(name for name in answered - allowed if "all" not in allowed):
        raise ReplayRefused(
            f"tool {outside[0]} did not go through the session when this run was recorded, so a "
            "replay would run the real thing. Record again with session.tool or session.execute; "
            f"or, if running it is harmless, pass allow_tools={outside}."
        )
    return Replay.prepare(recording, replace(options, allow_tools=tuple(allowed | unanswered)))


def usual_match(recording: Recording) -> str:
    """Reflight kept a turn's tool calls in the order that they ended, and served them in any."""
    kinds = [span.kind for span in recording.calls]
    has_a_batch = (Kind.TOOL, Kind.TOOL) in pairwise(kinds)
    is_reflights = recording.root and recording.root.text(attr.RUN_SOURCE) == SOURCE
    return Match.LENIENT if has_a_batch and is_reflights else Match.STRICT


def raise_if_stopped(replay: Replay, error: BaseException | None) -> None:
    result = replay.conclude(crash=in_words(error))
    if stop := result.divergence or result.stopped_early:
        raise stop.error() from error


def _settings_of(recording: Recording) -> wire.Document:
    return wire.mapping(recording.root and recording.root.json(attr.RUN_SETTINGS, {}))


class _Policy(engine.Replayer):
    """Reflight's `replay` took no rules. Without them fewer requests match, and never more."""

    _advice = ""

    def use_rules(self, given: Iterable[Rule]) -> None:
        try:
            self.matcher.redactor = engine.redactor_for(self.index.recording, given)
        except ReplayRefused:
            rules = wire.mapping(_settings_of(self.index.recording).get("redact"))
            self.matcher.redactor = for_replay({"builtin": rules.get("builtin")})
            self._advice = (
                "\nThe run was recorded with redact=. If the difference is a masked value, give "
                "replay() the same redact=."
            )

    def stop(self, divergence: Divergence) -> NoReturn:
        super().stop(replace(divergence, reason=divergence.reason + self._advice))


class Replayer(Session):
    """Answers from a run's folder. No client is called, and no tool is run."""

    mode = "replay"

    def __init__(
        self,
        run_dir: StrPath,
        step: bool = False,
        *,
        match: str | None = None,
        allow_tools: Sequence[str] = (),
        redact: Any = None,
    ) -> None:
        self.run_dir, self.step = Path(run_dir), step
        recording = folders.load(run_dir)
        replay = prepared(recording, Options(match=match or usual_match(recording)), allow_tools)
        given = Settings.from_environment().override(redact=rules_of(redact))
        settings = replace(replay.prepare_seams(given), discover=False)
        policy = _Policy(replay.index, replay.board, replay.options, settings)
        super().__init__(Scope(policy, settings), source=recording)
        self.task = handle_of(recording).task or ""
        self.replayed_status: str | None = None
        self.replayed_final_text: str | None = None
        self._replay = replay
        self._steps: list[int] = []
        self._stepper = Stepper(policy, 0, sys.exit) if step and sys.stdin.isatty() else None
        policy.on_step = self._on_step
        self._unjudged = weakref.finalize(self, _warn_of_calls_not_made, replay, self.run_dir)

    def _on_step(self, recorded: Recorded, call: Call) -> None:
        self._steps.append(recorded.step)
        if self._stepper:
            self._stepper(recorded, call)
        elif self.step:
            faults.say(f"step {recorded.step}: {named(recorded)}")

    def _client_for(self, client: Any, sdk: str, flow: Flow) -> Any:
        """A factory is not called, as it may want a key."""
        if clients.is_genuine(client) and self._retries(sdk) is not None:
            return clients.bound(client, self._here)
        return clients.bound(clients.offline(sdk, flow, retries=self._retries(sdk)), self._here)

    def _retries(self, sdk: str) -> int | None:
        kept = wire.mapping(_settings_of(self._replay.recording).get(RETRIES))
        return wire.count(kept.get(sdk, _SDK_RETRIES))

    def end(self, status: str = "completed", final_text: str | None = None) -> None:
        """Raises `ReplayDivergence` if a recorded call was not made, or one was swallowed."""
        if self._unjudged.detach():
            killed = self._replay.board.entries("killed")
            self.replayed_status = "killed" if killed else status
            self.replayed_final_text = final_text
        if not isinstance(self._error, KeyboardInterrupt):
            raise_if_stopped(self._replay, self._error)

    @cached_property
    def _events(self) -> list[Event]:
        return events_of(self._replay.recording)

    def _ending(self, field: str) -> str | None:
        ends = (event for event in self._events if event["type"] == "run_end")
        return wire.string(next(ends, {}).get(field))

    @property
    def recorded_status(self) -> str | None:
        return self._ending("status")

    @property
    def recorded_final_text(self) -> str | None:
        return self._ending("final_text")

    @property
    def replay_log(self) -> list[tuple[str, str]]:
        """The type and hash of each event that has been served."""
        steps = steps_by_seq(self._replay.recording)
        by_step = {steps[e["seq"]]: e for e in self._events if e["seq"] in steps}
        served = (by_step[step] for step in self._steps if step in by_step)
        return [(event["type"], event[f"{HASHED[event['type']]}_hash"]) for event in served]


class AsyncReplayer(Replayer):
    """Its clients, its `execute` and its tools are awaited."""

    _flow = ASYNC


def _warn_of_calls_not_made(replay: Replay, run_dir: Path) -> None:
    """Of a session that was used and never ended. There is no caller left to raise to."""
    result = replay.conclude()
    if result.divergence and (result.llm_calls or result.tool_calls) and not replay.board.stopped:
        faults.say(f"{run_dir} was replayed without end(), which would say: {result.divergence}")


replay = Replayer
replay_async = AsyncReplayer

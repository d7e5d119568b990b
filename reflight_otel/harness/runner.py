"""Runs one case as a test: by replay, and live only where that is asked for."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final, Literal

from reflight_otel.harness.bench import Attempt, Bench, Launcher
from reflight_otel.harness.cases import CLAUDE_CODE, RECORDING_SUFFIX, Case, Mode
from reflight_otel.harness.launching import recording_of
from reflight_otel.harness.pins import awaits_pins
from reflight_otel.harness.refresh import refresh
from reflight_otel.schemas.errors import ReflightError

LIVE_RUNS: Final = 3
_UNPINNED: Final = "it passes now, but nothing checks its answer: `reflight test --refresh` pins it"


@dataclass(frozen=True, slots=True, kw_only=True)
class Live:
    """Leave to run a diverged or failed case for real."""

    runs: int = LIVE_RUNS
    """All must pass, since one may be luck."""
    refresh: bool = False
    """Then keep the last as the case's recording, and take the pinned values again."""

    def __post_init__(self) -> None:
        if self.runs < 1:
            raise ReflightError(f"re-verification takes at least 1 live run, not {self.runs}")


@dataclass(frozen=True, slots=True, kw_only=True)
class CaseResult:
    name: str
    path: Path
    state: Literal["passed", "failed", "skipped", "error"]
    mode: str
    """The case's mode; or `diverged`; or `live` or `replay→live` after re-verification."""
    failures: Sequence[str] = ()
    notes: Sequence[str] = ()
    run_ids: Sequence[str] = ()
    """Of the live runs, which are in the store."""
    cost_usd: float | None = 0
    """What the live runs cost; None if that is unknown."""
    seconds: float = 0

    @property
    def passed(self) -> bool:
        return self.state == "passed"


def run_case(case: Case, bench: Bench, live: Live | None = None) -> CaseResult:
    """Raises `ReflightError` if the case cannot be run. Shares nothing with any other call."""
    start = time.monotonic()
    result = CaseResult(name=case.name, path=case.path, state="failed", mode=str(case.mode))
    if reason := _reason_to_skip(case, bench):
        return replace(result, state="skipped", notes=[reason])
    if case.mode == Mode.LIVE:
        attempt = bench.attempt(case, None)
        result = replace(_after_live(result, [attempt]), failures=attempt.failures)
    else:
        result = _replay(case, bench, live, result)
    state: Literal["passed", "failed"] = "failed" if result.failures else "passed"
    return replace(result, state=state, seconds=time.monotonic() - start)


def _reason_to_skip(case: Case, bench: Bench) -> str | None:
    if case.agent == CLAUDE_CODE:
        return "a claude-code task is for `reflight run`"
    has_agent = case.command or case.agent or not isinstance(bench.driver, Launcher)
    if case.mode == Mode.LIVE and not (case.command or case.agent or (has_agent and case.task)):
        return "it has no command, agent or recording, so it is for `reflight check`"
    return None


def _replay(case: Case, bench: Bench, live: Live | None, result: CaseResult) -> CaseResult:
    can_refresh = bool(case.recording and case.recording.name.endswith(RECORDING_SUFFIX))
    if live and live.refresh and not can_refresh:
        live = replace(live, refresh=False)
        result = replace(result, notes=[f"only a NAME{RECORDING_SUFFIX} file can be refreshed"])
    if live and live.refresh and case.recording and not case.recording.exists():
        return _verify(case, bench, live, replace(result, mode="live"))
    recording = recording_of(case, bench.project)
    first = bench.attempt(case, recording)
    result = replace(result, notes=[*result.notes, *first.effects])
    is_unpinned = not first.failures and awaits_pins(case)
    if is_unpinned and not (live and live.refresh):
        return replace(result, notes=[*result.notes, _UNPINNED])
    if not ((first.failures or is_unpinned) and live and recording):
        mode = "diverged" if first.diverged else result.mode
        return replace(result, mode=mode, failures=first.failures)
    if live.refresh and first.holds_but_for_pins:
        failures, notes = refresh(case, recording, bench, is_new=False)
        return replace(result, failures=failures, notes=notes)
    notes = [*result.notes, *(f"before going live: {failure}" for failure in first.failures)]
    mode = "live" if first.diverged else "replay→live"
    return _verify(case, bench, live, replace(result, mode=mode, notes=notes))


def _verify(case: Case, bench: Bench, live: Live, result: CaseResult) -> CaseResult:
    # A refresh takes the pinned values anew. Otherwise they hold, or a wrong answer would pass.
    kept = (a for a in case.assertions if not (a.pinned and live.refresh))
    judged = replace(case, assertions=tuple(kept))
    attempts = [bench.attempt(judged, None, number) for number in range(live.runs)]
    passes = sum(not attempt.failures for attempt in attempts)
    tally = f"{passes} of {live.runs} live runs passed"
    result = _after_live(result, attempts)
    if passes < live.runs:
        failures = dict.fromkeys(failure for attempt in attempts for failure in attempt.failures)
        return replace(result, failures=[tally, *failures])
    result = replace(result, notes=[*result.notes, tally])
    if not (live.refresh and (last := attempts[-1].subject)):
        return result
    problems, notes = refresh(case, last.recording, bench, is_new=True)
    return replace(result, failures=problems, notes=[*result.notes, *notes])


def _after_live(result: CaseResult, attempts: Sequence[Attempt]) -> CaseResult:
    runs = [attempt.subject.priced_run for attempt in attempts if attempt.subject]
    costs = [run.cost_usd if run.llm_calls else 0 for run in runs]
    is_known = None not in costs and len(runs) == len(attempts)
    total = sum(filter(None, costs)) if is_known else None
    return replace(result, run_ids=[run.run_id for run in runs], cost_usd=total)

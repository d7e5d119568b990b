"""What a worker does for `impact`: replay one run, or fork it live."""

import atexit
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Literal

from reflight_otel.api import moves
from reflight_otel.api.launch import Replayed, fork_command, replay_command
from reflight_otel.api.outputs import has_answer
from reflight_otel.api.programs import CPYTHON, Program
from reflight_otel.api.warm.pool import warm_pythons
from reflight_otel.capture.settings import Settings
from reflight_otel.harness.causes import cause_of
from reflight_otel.harness.impact_output import novelties
from reflight_otel.harness.shared_folders import SharedFolder
from reflight_otel.replay.options import Options
from reflight_otel.replay.replayer import redactor_for
from reflight_otel.schemas.errors import ReflightError, ReplayRefused
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording

_STDERR_KEPT = 300
_CALLS_ALONE = "only the calls were compared, as neither stdout nor a final text was recorded"
_GONE = "the run's folder is gone, as is that of every attempt of `run` and `gate`"


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    recording: Recording
    program: Program
    options: Options
    settings: Settings
    timeout_s: float
    project: SharedFolder
    store: Layout | None
    """None on a cluster, where a fork's recording has to travel back."""
    warm: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    run_id: str
    state: Literal["matched", "matched_in_part", "diverged", "not_replayed"]
    cause: str = ""
    """Or the reason why it was not replayed."""
    step: int | None = None
    site: str | None = None
    field: str | None = None
    excerpt: str | None = None
    remarks: tuple[str, ...] = ()
    """What a match does not show."""


@dataclass(frozen=True, slots=True)
class Forked:
    run_id: str | None
    recording: Recording | None = None
    problem: str | None = None


def not_replayed(run_id: str, error: ReflightError) -> Outcome:
    """Without the run's id or its folder, so that runs with one reason are counted together."""
    reason = str(error).replace(f"run {run_id} cannot be replayed: ", "")
    reason = re.sub(r"(?s)the run's folder, .*, is gone", _GONE, reason)
    return Outcome(
        run_id=run_id, state="not_replayed", cause=reason.replace(f"run {run_id}", "the run")
    )


def replay_run(job: Job) -> Outcome:
    if job.warm:
        _stay_warm()
    is_late, run_id = _deadline(job), job.recording.run_id
    cause = f"the program did not end within {job.timeout_s:g} s"
    timed_out = Outcome(run_id=run_id, state="diverged", cause=cause)
    with tempfile.TemporaryFile() as errors:
        try:
            replayed = _replay(job, is_late, errors)
            _check_rules(job, replayed)
            if other := _other_output(job, replayed, errors):
                return other
        except ReflightError as error:
            if is_late():
                return timed_out
            said = _last_line(errors)
            return not_replayed(run_id, ReflightError(f"{error} ({said})") if said else error)
    result = replayed.result
    if is_late() and replayed.finished.status < 0:
        return timed_out
    if not (stop := result.divergence):
        return Outcome(
            run_id=run_id,
            state="matched_in_part" if result.stopped_early else "matched",
            remarks=(*result.effects(), *[_CALLS_ALONE] * (not has_answer(job.recording))),
        )
    cause = cause_of(stop, job.recording)
    return Outcome(
        run_id=run_id,
        state="diverged",
        cause=cause,
        step=stop.step,
        site=stop.site,
        field=stop.field,
        excerpt=stop.change or (None if stop.reason in cause else stop.reason),
    )


def _replay(job: Job, is_late: Callable[[], bool], errors: IO[bytes]) -> Replayed:
    return replay_command(
        job.recording,
        _here(job),
        job.options,
        settings=job.settings,
        echo_to=None,
        should_end=is_late,
        errors_to=errors.fileno(),
    )


def _other_output(job: Job, replayed: Replayed, errors: IO[bytes]) -> Outcome | None:
    """What a second replay does not say again varies by itself, and is no change in the code."""
    if replayed.result.divergence or replayed.result.stopped_early:
        return None
    program, options = _here(job), job.options
    program = replace(program, cwd=program.cwd or os.getcwd())
    found = novelties(job.recording, replayed, program)
    if found and not (options.allow_tools or options.allow_network or options.allow_subprocess):
        second = _replay(job, _deadline(job), errors)
        if not second.result.divergence:
            again = {new.steady for new in novelties(job.recording, second, program)}
            found = [new for new in found if new.steady in again]
    if not found:
        return None
    return Outcome(
        run_id=job.recording.run_id,
        state="diverged",
        cause=f"every call matched, but {found[0].where} changed",
        excerpt=found[0].excerpt,
    )


def fork_run(job: Job) -> Forked:
    options = Options(fork=True, allow_tools=job.options.allow_tools)
    is_late = _deadline(job)
    with tempfile.TemporaryDirectory(prefix="reflight-") as scratch:
        layout = job.store or Layout(Path(scratch))
        try:
            recorded, result = fork_command(
                job.recording,
                _here(job),
                options,
                job.settings,
                layout,
                echo_to=None,
                should_end=is_late,
            )
        except ReflightError as error:
            return Forked(None, problem=str(error))
        problem = str(result.divergence) if result.divergence else None
        if is_late() and recorded.finished.status < 0:
            problem = f"it did not end within {job.timeout_s:g} s"
        if job.store:
            return Forked(recorded.run_id, problem=problem)
        from reflight_otel.api.store import load_recording  # DuckDB is slow to import.

        return Forked(recorded.run_id, load_recording(recorded.run_id, layout)[0], problem)


@cache
def _stay_warm() -> None:
    """For the life of the worker."""
    stack = ExitStack()
    stack.enter_context(warm_pythons())
    atexit.register(stack.close)


def _deadline(job: Job) -> Callable[[], bool]:
    at = time.monotonic() + job.timeout_s
    return lambda: time.monotonic() > at


def _check_rules(job: Job, replayed: Replayed) -> None:
    """A redaction rule that was not given again is no change in the code."""
    if stop := replayed.result.divergence:
        try:
            redactor_for(job.recording, job.settings.redact)
        except ReplayRefused as refusal:
            if str(refusal) == stop.reason:
                raise


def _last_line(errors: IO[bytes]) -> str:
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - _STDERR_KEPT))
    return errors.read().decode(errors="replace").strip().rpartition("\n")[2]


def _here(job: Job) -> Program:
    """On a cluster: in the project's copy, and with the worker's Python."""
    program, home, copy = job.program, job.project.path, job.project.here()
    if copy == home:
        return program
    folder = Path(program.cwd or home)
    if not folder.is_relative_to(home):
        raise ReplayRefused(
            f"the run's folder, {folder}, is outside {home}, and only that is sent to the "
            "cluster. Start `reflight impact` in a folder that holds it."
        )
    moved = partial(moves.moved, old=home, new=copy)
    first, *rest = program.command
    if CPYTHON.fullmatch(name := os.path.basename(first)):
        first = sys.executable
    elif os.path.isabs(first) and not os.path.exists(first := moved(first)):
        first = name
    return replace(program, command=[first, *map(moved, rest)], cwd=moved(str(folder)))

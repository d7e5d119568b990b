"""Records or replays a command. The launcher holds the run's root, and judges a replay."""

import os
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from reflight_otel.api import handover, recorders, zones
from reflight_otel.api.child import Finished, Launch, run_command, run_launch
from reflight_otel.api.exits import Exit
from reflight_otel.api.outputs import Outputs, outputs_of
from reflight_otel.api.programs import Program
from reflight_otel.api.reachable import check_reachable
from reflight_otel.api.replays import Replay
from reflight_otel.api.sinks import sink_for
from reflight_otel.api.warm import doubts, pool
from reflight_otel.api.warm.python import Lost
from reflight_otel.api.warm.shapes import HASH_SEED
from reflight_otel.capture.identity import Identity
from reflight_otel.capture.limits import Governor
from reflight_otel.capture.settings import Settings
from reflight_otel.instrument import named_tools, telemetry
from reflight_otel.replay.options import Options, patience
from reflight_otel.replay.result import Result
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import ReflightError, ReplayRefused
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Attributes, Recording

_STOPPED_BY_THE_USER = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP)


@dataclass(frozen=True, slots=True)
class Recorded:
    run_id: str
    finished: Finished


@dataclass(frozen=True, slots=True)
class Replayed:
    result: Result
    finished: Finished
    outputs: Outputs | None
    """None if the recording has no stdout."""
    restart_at: int | None = None
    """The step that the debugger was told to go back to."""
    quit: bool = False
    """The debugger was told to quit, so there is no verdict."""

    @property
    def same_stdout(self) -> bool | None:
        return self.outputs and self.outputs.recorded == self.outputs.replayed


def record_command(
    program: Program,
    settings: Settings,
    layout: Layout,
    *,
    echo_to: int | None = 1,
    attributes: Attributes | None = None,
    should_end: Callable[[], bool] = bool,
) -> Recorded:
    """The journal is closed afterwards, but not folded."""
    command, cwd = program.command, program.cwd
    check_reachable(program)
    for setting in settings.tools:
        named_tools.parse(setting)
    # With the seed that it had, a replay iterates over sets in the same order.
    seed = program.environment.get(HASH_SEED) or os.environ.get(HASH_SEED, "")
    seed = seed if seed.isdigit() else str(secrets.randbelow(2**32 - 1) + 1)
    described = {**recorders.root_attributes(settings, command), attr.RUN_HASH_SEED: int(seed)}
    described[attr.RUN_TIME_ZONE] = zones.described({**os.environ, **program.environment})
    described |= {**({attr.RUN_CWD: cwd} if cwd else {}), **(attributes or {})}
    recorder = recorders.new_recorder(
        Identity.new(), layout, replace(settings, governor=Governor()), lambda: described
    )
    recorder.expect_children()
    run = recorder.run
    run.launches = True
    if run.roster is None:
        raise ReflightError("recording a command needs a temporary folder to write to; set TMPDIR")
    extra = {
        **settings.to_environment(),
        **handover.Parent(run.identity, run.roster, layout, os.getpid()).to_environment(),
        "REFLIGHT_DIR": str(layout.root),
        HASH_SEED: seed,
        **program.environment,
    }
    finished = run_command(
        command,
        handover.launch_environment(extra),
        cwd=cwd,
        echo_to=echo_to,
        should_end=should_end,
        on_start=recorder.open,
    )
    sink = sink_for(layout)
    sink.exiting = True
    recorder.end(replace(recorders.ending_of(Exit(finished.status)), stdout=finished.stdout))
    sink.close(fold=False)
    return Recorded(run.identity.run_id, finished)


def replay_command(
    recording: Recording,
    program: Program,
    options: Options,
    *,
    settings: Settings | None = None,
    echo_to: int | None = 1,
    should_end: Callable[[], bool] = bool,
    errors_to: int = 2,
) -> Replayed:
    """Within `warm_pythons()`, it may be a fork of a Python that has the libraries loaded."""
    check_reachable(program)
    play = partial(_replay, recording, program, options, settings, should_end)
    pythons = pool.active()
    if pythons is None or echo_to is not None or not _may_run_twice(options):
        return play(partial(run_launch, echo_to=echo_to, errors_to=errors_to))
    recorded = recording.root.json(attr.RUN_SETTINGS, {}) if recording.root else {}
    doubt_of = partial(_doubt, recording if pythons.stdout_matters else None)
    with pool.Turn(pythons, (settings or Settings()).adopt(recorded).packages, errors_to) as turn:
        doubt = None
        with suppress(Lost):
            replayed = play(turn.run)
            if should_end() or replayed.finished.status in _STOPPED_BY_THE_USER:
                return replayed
            if not turn.must_check(doubt := doubt_of(replayed)):
                turn.settle(doubt)
                return replayed
        replayed = play(turn.run_afresh)
        turn.settle(doubt_of(replayed), of_the_fork=doubt)
        return replayed


def _may_run_twice(options: Options) -> bool:
    allowed = options.allow_tools or options.allow_network or options.allow_subprocess
    return not (allowed or options.live_tools or options.step is not None)


def _doubt(with_stdout: Recording | None, replayed: Replayed) -> doubts.Doubt | None:
    if stop := replayed.result.divergence:
        return doubts.about_divergence(stop)
    if with_stdout and with_stdout.root and replayed.same_stdout is False:
        return doubts.about_stdout(with_stdout.root.data(attr.STDOUT), replayed.finished.stdout)
    return None


def _replay(
    recording: Recording,
    program: Program,
    options: Options,
    settings: Settings | None,
    should_end: Callable[[], bool],
    run: Callable[[Launch, Callable[[], bool]], Finished],
) -> Replayed:
    replay = Replay.prepare(recording, options, shared=True)
    hangs = hangs_after_stop(replay)
    try:
        extra = {
            **replay.placeholders(),
            **telemetry.QUIET,
            **(settings.to_environment() if settings else {}),
            **replay_environment(replay),
            **program.environment,
        }
        launch = Launch(program.command, handover.launch_environment(extra), program.cwd)
        finished = run(launch, lambda: hangs() or should_end())
        if not replay.board.entries("joined"):
            raise ReplayRefused(
                f"{program.command[0]} ended with status {finished.status} without joining the "
                "replay, so whatever it did was live. The command must start a Python that has "
                "reflight-otel, and keep PYTHONPATH."
            )
        return Replayed(
            replay.conclude(exit_status=finished.status),
            finished,
            outputs_of(recording, finished.stdout, settings or Settings()),
            next(iter(replay.board.entries("restart")), None),
            bool(replay.board.entries("quit")),
        )
    finally:
        replay.discard()


def fork_command(
    recording: Recording,
    program: Program,
    options: Options,
    settings: Settings,
    layout: Layout,
    *,
    echo_to: int | None = 1,
    should_end: Callable[[], bool] = bool,
) -> tuple[Recorded, Result]:
    replay = Replay.prepare(recording, options, shared=True)
    hangs = hangs_after_stop(replay)
    try:
        recorded = record_command(
            replace(program, environment={**replay_environment(replay), **program.environment}),
            replay.fork_settings(settings),
            layout,
            echo_to=echo_to,
            attributes={attr.RUN_FORKED_FROM: recording.run_id},
            should_end=lambda: hangs() or should_end(),
        )
        return recorded, replay.conclude()
    finally:
        replay.discard()


def replay_environment(replay: Replay) -> dict[str, str]:
    seed = replay.recording.root.integer(attr.RUN_HASH_SEED) if replay.recording.root else None
    seeded = {HASH_SEED: str(seed)} if seed is not None and 0 <= seed < 2**32 else {}
    return {handover.REPLAY: str(replay.folder), **seeded, **zones.variables(replay.recording)}


def hangs_after_stop(replay: Replay) -> Callable[[], bool]:
    """The thread or process that diverged may be one that the rest waits on for ever."""
    deadline: list[float] = []

    def check() -> bool:
        if replay.board.stopped and not deadline:
            deadline.append(time.monotonic() + patience())
        return bool(deadline) and time.monotonic() > deadline[0]

    return check

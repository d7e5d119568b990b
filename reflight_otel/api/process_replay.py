"""A whole process as a replay."""

import _thread
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from reflight_otel.api import exits, handover, zones
from reflight_otel.api.exits import Exit
from reflight_otel.api.replays import Replay, in_words
from reflight_otel.api.warm import lessons
from reflight_otel.capture import faults
from reflight_otel.capture.policy import Policy
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.scope import Scope, set_process_scope
from reflight_otel.capture.settings import Settings
from reflight_otel.instrument import telemetry
from reflight_otel.instrument.subprocesses import inherited_place
from reflight_otel.replay.fork import Fork
from reflight_otel.replay.options import Options, patience
from reflight_otel.replay.replayer import Replayer
from reflight_otel.replay.retake import Retake
from reflight_otel.schemas.errors import ReplayDivergence
from reflight_otel.schemas.layout import Layout

_WATCH_EVERY_S = 0.2


def join(folder: Path, new_recorder: Callable[[Settings], Recorder]) -> None:
    """Take part in a replay that another process owns, and will judge."""
    replay, main, pid = Replay.join(folder), handover.is_main_process(), os.getpid()

    def tell_owner(exit: Exit) -> None:
        if main and pid == os.getpid() and exit.error and not _is_divergence(exit.error):
            replay.board.log("crash", in_words(exit.error))
        if replay.options.retake:
            return  # Its recorder has yet to seal the run, and sees to a kill.
        if main and pid == os.getpid() and not exit.status and replay.board.entries("killed"):
            exits.leave_now(1)  # As the recorded program did, when it swallowed the kill.

    replayer = _start(replay, new_recorder)
    if main and replay.options.step is not None:
        from reflight_otel.replay.stepper import Stepper

        replayer.on_step = Stepper(replayer, replay.options.step, lambda: exits.leave_now(0))
    replayer.on_stop = exits.Swallowed(lambda: os._exit(1))
    exits.on_exit(tell_owner)
    lessons.take_notes(folder)
    replay.board.log("joined", pid)


def own(ref: str) -> None:
    """`REFLIGHT_REPLAY`: no launcher waits for this process, so it judges itself at exit."""
    from reflight_otel.api.store import load_recording

    recording, _ = load_recording(ref, Layout.find())
    replay, pid = Replay.prepare(recording, Options.from_environment(), shared=True), os.getpid()
    os.environ.update(
        {**replay.placeholders(), **telemetry.QUIET, handover.REPLAY: str(replay.folder)}
    )
    os.environ.update(zones.variables(recording))
    time.tzset()
    handover.is_main_process()

    def judge(exit: Exit) -> None:
        if pid != os.getpid():
            return
        crash = None if _is_divergence(exit.error) else in_words(exit.error)
        result = replay.conclude(
            crash=crash, exit_status=None if replay.index.kill else exit.status
        )
        replay.discard()
        faults.say(str(result.divergence or result.stopped_early or "the replay matched"))
        if result.divergence or (not exit.status and replay.board.entries("killed")):
            exits.leave_now(1)
        if result.stopped_early:
            exits.leave_now(0)

    def end_a_hang() -> None:
        """The thread or process that diverged may be one that the rest waits on for ever."""
        while not replay.board.stopped:
            time.sleep(_WATCH_EVERY_S)
        time.sleep(patience())
        judge(Exit(None))

    _start(replay).on_stop = exits.Swallowed(lambda: judge(Exit(None)))
    exits.on_exit(judge)
    _thread.start_new_thread(end_a_hang, ())


def _start(replay: Replay, new_recorder: Callable[[Settings], Recorder] | None = None) -> Replayer:
    settings = replay.prepare_seams(Settings.from_environment())
    replayer = replay.replayer(settings)
    policy: Policy = replayer
    if new_recorder and (replay.options.fork or replay.options.retake):
        policy = (Fork if replay.options.fork else Retake)(replayer, new_recorder(settings))
    _hide_tracebacks_of_divergences()
    set_process_scope(Scope(policy, settings, *inherited_place()))
    return replayer


def _is_divergence(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_divergence, error.exceptions))
    return isinstance(error, ReplayDivergence)


def _hide_tracebacks_of_divergences() -> None:
    """The report at the end says it better than forty frames of an SDK."""
    of_process, of_thread = sys.excepthook, threading.excepthook
    sys.excepthook = lambda *info: None if _is_divergence(info[1]) else of_process(*info)
    threading.excepthook = lambda info: None if _is_divergence(info.exc_value) else of_thread(info)

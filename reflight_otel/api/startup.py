"""Makes a whole process record, or replay, as its environment says."""

import os
from collections.abc import Callable
from pathlib import Path

from reflight_otel.api import exits, handover, recorders, requests
from reflight_otel.api.handover import Parent
from reflight_otel.capture import faults
from reflight_otel.capture.identity import Identity
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.run import Ending
from reflight_otel.capture.scope import Scope, process_scope, set_process_scope
from reflight_otel.capture.settings import Settings
from reflight_otel.instrument.subprocesses import inherited_place
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Attributes


def start_process() -> None:
    if os.environ.get(handover.OFF) or process_scope():
        return
    if os.environ.get(handover.REPLAY) or os.environ.get("REFLIGHT_REPLAY"):
        _start_replay()
        return
    sdk_is_off = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if sdk_is_off and handover.RUN not in os.environ:
        return
    try:
        settings = Settings.from_environment()
        recorders.prepare(settings)
        set_process_scope(Scope(process_recorder(settings), settings, *inherited_place()))
        requests.install()
    except Exception as error:
        cause = str(error) if isinstance(error, ReflightError) else faults.describe(error)
        faults.say(f"{cause.removesuffix('.')}. The agent goes on, and is not recorded.")


def _start_replay() -> None:
    """Both launchers run the program after an exception here, so this exits instead."""
    try:
        from reflight_otel.api import process_replay
        from reflight_otel.api.warm.channel import SERVE

        if descriptor := os.environ.pop(SERVE, None):
            from reflight_otel.api.warm.server import serve

            serve(int(descriptor))
        if folder := os.environ.get(handover.REPLAY):
            process_replay.join(Path(folder), process_recorder)
        else:
            process_replay.own(os.environ["REFLIGHT_REPLAY"])
    except BaseException as error:
        known = isinstance(error, ReflightError)
        faults.say(str(error) if known else f"cannot start the replay: {error!r}")
        exits.leave_now(2)


def process_recorder(settings: Settings) -> Recorder:
    """A part of the parent's run if there is one. Else a new run, which children will join."""

    def describe() -> Attributes:
        exits.watch_program()
        return recorders.root_attributes(settings, recorders.own_command())

    main = handover.is_main_process()
    if parent := Parent.from_environment():
        recorder = _new_recorder(parent.identity, parent.layout, settings, describe)
        recorder.run.child_of, recorder.run.main = parent.roster, main
        return recorder
    layout = Layout.find()
    recorder = _new_recorder(Identity.new(), layout, settings, describe)
    recorder.expect_children()
    if roster := recorder.run.roster:
        os.environ.update(
            Parent(recorder.run.identity, roster, layout, os.getpid()).to_environment()
        )
    return recorder


def _new_recorder(
    identity: Identity, layout: Layout, settings: Settings, describe: Callable[[], Attributes]
) -> Recorder:
    recorder = recorders.new_recorder(identity, layout, settings, describe)
    recorder.on_kill = exits.Swallowed(lambda: os._exit(0))  # The exit handler makes that 1.
    return recorder


def stop_process() -> None:
    """End the process's run now. A replay cannot be switched off."""
    scope = process_scope()
    if scope and isinstance(scope.policy, Recorder):
        set_process_scope(None)
        recorders.finish(scope, scope.policy, Ending())
        for name in (handover.RUN, handover.MAIN):
            os.environ.pop(name, None)

"""Begins and ends recorded runs, for a process, a block or a request."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from reflight_otel.api import exits, variables, zones
from reflight_otel.api.exits import Exit
from reflight_otel.api.sinks import all_sinks, sink_for
from reflight_otel.capture import codec, faults, usercode
from reflight_otel.capture.identity import Identity
from reflight_otel.capture.limits import Governor
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.capture.run import Ending, Run, end_open_runs
from reflight_otel.capture.scope import Scope, current, process_scope
from reflight_otel.capture.serial import after_all_writes
from reflight_otel.capture.settings import Settings
from reflight_otel.instrument import chance, named_tools, seams
from reflight_otel.instrument.outcomes import shielded
from reflight_otel.instrument.tool_requests import ToolRequests
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import RunStatus
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.run import JUDGE_AGENT
from reflight_otel.schemas.span import Attributes, Value

_STARTED_IN = os.getcwd() if os.path.exists(".") else os.sep


def prepare(settings: Settings) -> None:
    """Attach what a run with these settings needs, whether it records or replays."""
    usercode.claim_packages(settings.packages)
    seams.install()
    named_tools.watch(settings.tools)
    if settings.draw_secrets:
        chance.install_for_secrets()


def root_attributes(settings: Settings, command: Sequence[str] | None) -> dict[str, Value]:
    """`command` is None for a run that no command would repeat, such as a server's request."""
    agent = settings.agent or program_name(command or sys.orig_argv)
    attributes: dict[str, Value] = {
        attr.RUN_NAME: settings.name or agent,
        attr.RUN_AGENT: agent,
        attr.RUN_TASK: settings.task or "",
        attr.RUN_CWD: _STARTED_IN,
        attr.RUN_TIME_ZONE: zones.described(),
        attr.RUN_VARIABLES: json.dumps(variables.names_set()),
    }
    if command and agent != JUDGE_AGENT:  # Replaying the judge would start it again.
        attributes[attr.RUN_COMMAND] = json.dumps(list(command))
    shared = settings.shared_with_replay()
    if settings.redact:
        shared["redact"] = Redactor(settings.redact).description()
    if limits := {
        k: v for k, v in asdict(settings.governor).items() if v is not None and v is not False
    }:
        shared["governor"] = limits
    if shared:
        attributes[attr.RUN_SETTINGS] = json.dumps(shared)
    return attributes


def program_name(command: Sequence[str]) -> str:
    for before, word in zip(("", *command), command, strict=False):
        if before == "-m" and word.replace(".", "").isidentifier():
            return word
        if before == "-c":
            break
        if word.endswith(".py"):
            return os.path.basename(word).removesuffix(".py")
    program = command[1] if command[1:2] and os.path.isfile(command[1]) else next(iter(command), "")
    return os.path.basename(program) or "agent"


def own_command(*, for_block: bool = False) -> list[str] | None:
    """None in a notebook or at a prompt, where starting Python again would repeat nothing."""
    typed_in = hasattr(sys, "ps1") or "ipykernel" in sys.modules or len(sys.orig_argv) < 2
    # Nor would starting a whole test suite or server repeat one block of it.
    hosted = for_block and program_name(sys.orig_argv) in usercode.RUNNERS
    return None if typed_in or hosted else [sys.executable, *sys.orig_argv[1:]]


def new_recorder(
    identity: Identity, layout: Layout, settings: Settings, describe: Callable[[], Attributes]
) -> Recorder:
    exits.on_exit(_end_process)
    sink, redactor = sink_for(layout), Redactor(settings.redact)
    run = Run(identity, sink, lambda: _with_project(describe(), layout), redactor)
    return recorder_for(run, settings, layout)


def _with_project(described: Attributes, layout: Layout) -> Attributes:
    if attr.RUN_COMMAND not in described or not (project := layout.project):
        return described
    is_inside = Path(str(described.get(attr.RUN_CWD))).is_relative_to(project)
    return {**described, attr.RUN_PROJECT: str(project)} if is_inside else described


def recorder_for(run: Run, settings: Settings, layout: Layout) -> Recorder:
    if settings.governor == Governor():
        return Recorder(run)
    from reflight_otel.capture.governor import GovernedRecorder
    from reflight_otel.providers.prices import load_prices

    return GovernedRecorder(run, settings.governor, lambda: load_prices(layout))


def finish(scope: Scope, recorder: Recorder, ending: Ending, *, now: bool = False) -> None:
    with shielded(scope):
        scope.state(ToolRequests).finish(scope)
        for setting in named_tools.not_found(scope.settings.tools):
            recorder.note(f"--tool {setting} was not found: the program never defined it.")
    recorder.end(ending, now=now)


@contextmanager
def finishing(scope: Scope, recorder: Recorder) -> Iterator[None]:
    """End the run as the block ends."""
    try:
        yield
    except BaseException as error:
        finish(scope, recorder, ending_by(error))
        if isinstance(error, Exception) and (kill := recorder.kill):
            raise kill from error
        raise
    finish(scope, recorder, Ending())
    if kill := recorder.kill:
        raise kill


def ending_by(error: BaseException | None) -> Ending:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return Ending()
    return Ending(status=RunStatus.ERROR, error=codec.encode(error).data)


def ending_of(exit: Exit) -> Ending:
    ending = replace(ending_by(exit.error), exit_status=exit.status)
    if exit.status:
        return replace(ending, status=RunStatus.KILLED if exit.status < 0 else RunStatus.ERROR)
    return ending


def recorder_of(scope: Scope | None) -> Recorder | None:
    policy = scope.policy if scope else None
    found = getattr(policy, "recorder", policy)
    return found if isinstance(found, Recorder) else None


def _end_process(exit: Exit) -> None:
    ending = ending_of(exit)
    for sink in all_sinks():
        sink.exiting = True
    scope = process_scope()
    recorder = recorder_of(scope)
    swallowed = recorder.kill if recorder and not exit.status else None
    if scope and recorder:
        finish(scope, recorder, replace(ending, exit_status=1) if swallowed else ending, now=True)
    end_open_runs(ending)
    for sink in all_sinks():
        after_all_writes(sink.close)
    if swallowed:
        faults.say(f"the governor killed the run: {swallowed}")
        after_all_writes(lambda: exits.leave_now(1))


def _before_fork() -> None:
    if recorder := recorder_of(current()):
        recorder.expect_children()


def _after_fork() -> None:
    """The parent's open tool requests are the parent's to report on."""
    for scope in filter(None, (current(), process_scope())):
        scope.state(ToolRequests).disown()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)

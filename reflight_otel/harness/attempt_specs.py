"""Gathers what the attempts at a case need, and refuses what none of them could run."""

import os
from dataclasses import replace
from pathlib import Path

from reflight_otel.api.programs import program_for
from reflight_otel.harness.attempts import AttemptSpec
from reflight_otel.harness.cases import CLAUDE_CODE, Case, Mode
from reflight_otel.harness.launching import command_of, options_of, recording_of, settings_of
from reflight_otel.harness.sandboxes.base import SandboxOptions
from reflight_otel.harness.shared_folders import SharedFolder
from reflight_otel.providers.prices import load_prices
from reflight_otel.replay import preflight
from reflight_otel.schemas.errors import ReflightError, ReplayRefused
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording


def first_spec(
    case: Case, model: str | None, sandbox: SandboxOptions, project: Path, layout: Layout
) -> AttemptSpec:
    """Raises `ReflightError`, before anything has been spent."""
    if model and case.mode != Mode.LIVE:
        raise ReflightError(
            f"{case.path}: in mode {case.mode} the model's answers come from the recording, so "
            "-m cannot change the model. Set `mode: live`, in which the tools really run."
        )
    if case.agent != CLAUDE_CODE:
        command_of(case, project, bool)
    elif case.mode != Mode.LIVE or not case.task:
        raise ReflightError(f"{case.path}: {CLAUDE_CODE} needs a task, and runs only in mode live")
    if missing := [name for name in sandbox.pass_env if name not in os.environ]:
        raise ReflightError(f"--pass-env {missing[0]}: there is no such variable")
    recording = recording_of(case, project)
    settings = settings_of(case).override(task=_task(case, recording))
    if "\0" in (settings.task or ""):
        raise ReflightError(f"{case.path}: the task holds a NUL character, which no variable can")
    served = None if case.mode == Mode.LIVE else recording
    try:
        if served:
            preflight.check(served, options_of(case))
    except ReplayRefused as refusal:
        raise ReplayRefused(f"{case.path}: {refusal}") from None
    return AttemptSpec(
        case=replace(case, path=case.path.resolve()),
        project=SharedFolder(project),
        model=model,
        sandbox=sandbox,
        recording=served,
        settings=settings,
        variables={name: os.environ[name] for name in sandbox.pass_env},
        price_file=_price_file(layout),
    )


def _task(case: Case, recording: Recording | None) -> str | None:
    if case.task is not None or recording is None:
        return case.task
    program = program_for(recording, case.command, case.agent, local=False)
    return program.environment.get("REFLIGHT_TASK")


def _price_file(layout: Layout) -> bytes | None:
    load_prices(layout)  # Refuses a broken one.
    path = Path(os.environ.get("REFLIGHT_PRICES") or layout.root / "prices.json").expanduser()
    return path.read_bytes() if path.exists() else None

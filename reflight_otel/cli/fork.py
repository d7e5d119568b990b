"""`reflight fork`"""

import json
import sys
from typing import Any

import click

from reflight_otel.api.child import shell_status
from reflight_otel.api.launch import fork_command
from reflight_otel.api.notices import notify
from reflight_otel.api.programs import program_for
from reflight_otel.api.store import load_recording
from reflight_otel.capture.settings import Settings
from reflight_otel.cli import render
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.cli.recorded import calls, report_recorded
from reflight_otel.cli.run_options import agent_option, allow_tool_option, recording_options
from reflight_otel.replay.options import Options
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout


@click.command("fork")
@click.argument("ref", metavar="RUN")
@click.option(
    "--at", type=int, metavar="STEP", help="The first live step. [default: the first that differs]"
)
@click.option(
    "--set-result", "results", metavar="STEP=JSON", multiple=True, help="Serve this result instead."
)
@allow_tool_option
@agent_option
@recording_options
@json_option
@store_option
@click.argument("command", metavar="[-- CMD...]", nargs=-1, type=click.UNPROCESSED)
def command(
    ref: str,
    command: tuple[str, ...],
    at: int | None,
    results: tuple[str, ...],
    allow_tools: tuple[str, ...],
    agent: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Serve a run's steps up to a point, then go live, as a new run.

    From that point models are called and tools run for real, so it needs your keys. The exit
    status is the command's, or 1 if the program leaves the recording before --at.

    \b
      reflight fork last                      # after a fix: live from the first change
      reflight fork last --at 4
      reflight fork last --set-result '3={"status": "shipped"}'
    """
    layout = Layout.find()
    recording, local = load_recording(ref, layout)
    recorded, result = fork_command(
        recording,
        program_for(recording, command, agent, local=local, store=layout, attempt_here=True),
        Options(fork=True, at=at, results=tuple(map(_result, results)), allow_tools=allow_tools),
        Settings.from_environment().override(**given),
        layout,
        echo_to=2 if as_json else 1,
    )
    for note in result.notes:
        notify(note)
    if result.masked_values:
        notify(f"the fork served {render.count_of(result.masked_values, 'masked value')}")
    notify(f"served from {recording.run_id[:8]}: {calls(result.llm_calls, result.tool_calls)}")
    if result.divergence:
        notify(str(result.divergence))
    report_recorded(recorded.run_id, as_json=as_json)
    sys.exit(1 if result.divergence else shell_status(recorded.finished.status))


def _result(setting: str) -> tuple[int, str]:
    step, _, text = setting.partition("=")
    if not step.strip().isdecimal():
        raise ReflightError(f"--set-result {setting}: write STEP=JSON, such as 3='\"shipped\"'")
    try:
        json.loads(text)
    except ValueError as error:
        raise ReflightError(
            f"--set-result {step}: that is not JSON ({error}). A string needs its double quotes."
        ) from None
    return int(step), text

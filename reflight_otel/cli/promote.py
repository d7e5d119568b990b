"""`reflight promote`"""

from typing import Any

import click

from reflight_otel.api.notices import notify
from reflight_otel.api.programs import function_command
from reflight_otel.api.store import load_recording, open_store
from reflight_otel.cli import render
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.cli.run_options import (
    agent_option,
    allow_options,
    match_option,
    redact_option,
    volatile_option,
)
from reflight_otel.harness.promote import UNCAUGHT, promote
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout


@click.command("promote")
@click.argument("ref", metavar="RUN")
@click.option("--tests-dir", default="agent_tests", show_default=True, help="Where to write.")
@click.option("--name", help="The case's name. [default: the run's]")
@click.option("--no-trials", is_flag=True, help="Run nothing, and so leave stdout unpinned.")
@match_option
@allow_options
@volatile_option
@redact_option
@agent_option
@json_option
@store_option
@click.argument("command", metavar="[-- CMD...]", nargs=-1, type=click.UNPROCESSED)
def command(
    ref: str,
    command: tuple[str, ...],
    tests_dir: str,
    name: str | None,
    no_trials: bool,
    agent: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Turn a run into a regression test: NAME.yaml, and NAME.reflight.jsonl beside it.

    A passing run's answer is pinned, from trial replays. A failed run's test is red until the
    bug is fixed. Run this in the project's root, and commit both files.
    """
    if agent and command:
        raise ReflightError("give either --agent or a command, not both")
    recording, local = load_recording(ref, Layout.find())
    promoted = promote(
        recording,
        tests_dir,
        command=function_command(agent) if agent else command,
        local=local,
        trials=not no_trials,
        findings=open_store().run(recording.run_id if local else ref).findings,
        name=name,
        settings=settings,
    )
    for note in promoted.notes:
        notify(note)
    if as_json:
        render.print_json(promoted)
        return
    render.echo("\n".join(map(render.one_line, map(str, (promoted.case, promoted.recording)))))
    if promoted.failed and not any(note.startswith(UNCAUGHT) for note in promoted.notes):
        notify("the run failed, so this test is red until the bug is fixed")
    render.suggest(("test", str(promoted.case)))

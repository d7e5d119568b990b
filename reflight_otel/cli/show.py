"""`reflight show`"""

import os

import click

from reflight_otel.api.store import load_step, open_store
from reflight_otel.api.wording import failing_step
from reflight_otel.cli import render
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.cli.step_detail import print_step
from reflight_otel.cli.timeline import print_timeline
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.run import Run
from reflight_otel.schemas.wire import to_wire


@click.command("show")
@click.argument("ref", metavar="[RUN]", default="last")
@click.option("--step", type=int, metavar="N", help="Show this step in full.")
@json_option
@store_option
def command(ref: str, step: int | None, as_json: bool) -> None:
    """Show one run, step by step.

    RUN is a name, a run id or the start of one, a recording file, or `last` (the default).
    """
    if step is not None:
        found, span = load_step(ref, step, Layout.find())
        if as_json:
            render.print_json(render.plain(found) | {"attributes": to_wire(span)})
        else:
            print_step(found, span)
    elif as_json:
        render.print_json(open_store().run(ref))
    else:
        _suggest(print_run(ref), ref)


def print_run(ref: str) -> Run:
    run = open_store().run(ref)
    print_timeline(run)
    return run


def _suggest(run: Run, ref: str) -> None:
    name = ref if os.path.isfile(ref) else run.run_id[:8]
    commands: list[tuple[str, ...]] = []
    if run.steps:
        commands.append(("show", name, "--step", str(_worst_step(run))))
    if run.steps and run.replayable:
        commands.append(("replay", name))
        if run.verdict == "fail":
            commands.append(("promote", name))
    render.suggest(*commands)


def _worst_step(run: Run) -> int:
    found = failing_step(run)
    return run.steps[-1].step if found is None else found

"""`reflight test`"""

import sys
import textwrap
from collections import Counter
from pathlib import Path

import click

from reflight_otel.api.warm.pool import warm_pythons
from reflight_otel.cli import render
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.harness.bench import Bench
from reflight_otel.harness.cases import find_cases, load_case
from reflight_otel.harness.runner import LIVE_RUNS, CaseResult, Live, run_case
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.terminal import printable

_COLOURS = {"passed": "green", "failed": "red", "error": "red", "skipped": "yellow"}


@click.command("test")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--live", is_flag=True, help="Run each diverged or failed case for real.")
@click.option(
    "--refresh", is_flag=True, help="As --live; then keep the new recording and pinned values."
)
@click.option(
    "-n",
    "runs",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"How many live runs must all pass. [default: {LIVE_RUNS}]",
)
@json_option
@store_option
def command(
    paths: tuple[str, ...], live: bool, refresh: bool, runs: int | None, as_json: bool
) -> None:
    """Replay case files against today's code, and apply their assertions to what it does.

    PATH is a case file or a folder, by default agent_tests. Exits with 1 if a case fails, and
    with 2 if one cannot be run.
    """
    if runs and not (live or refresh):
        raise ReflightError("-n counts live runs, so it needs --live or --refresh")
    leave = Live(runs=runs or LIVE_RUNS, refresh=refresh) if live or refresh else None
    click.get_current_context().with_resource(warm_pythons())
    bench, results = Bench.at(Path(), Layout.find()), []
    for path in find_cases(paths or ["agent_tests"]):
        results.append(result := _run(path, bench, leave))
        if not as_json:
            _print_result(result)
    counts = Counter[str](result.state for result in results)
    if as_json:
        render.print_json([{**render.plain(each), "passed": each.passed} for each in results])
    else:
        render.echo("\n" + ", ".join(f"{counts[s]:,} {s}" for s in _COLOURS if counts[s]))
        if failed := [
            str(r.path) for r in results if r.mode in ("diverged", "replay") and r.failures
        ]:
            again = render.next_command(
                "test", "--refresh", *(paths or failed[:1] * (len(failed) == 1))
            )
            render.hint(f"After a change that you meant, run the agent live with: {again}")
    if counts["skipped"] == len(results):
        raise ReflightError("no case was run")
    sys.exit(2 if counts["error"] else 1 if counts["failed"] else 0)


def _run(path: Path, bench: Bench, live: Live | None) -> CaseResult:
    """One broken case does not hide the others."""
    try:
        return run_case(load_case(path), bench, live)
    except ReflightError as error:
        return CaseResult(name=path.stem, path=path, state="error", mode="", failures=[str(error)])


def _print_result(result: CaseResult) -> None:
    facts = [result.mode, render.duration(result.seconds * 1000)] if result.seconds else []
    facts += [f"cost {render.dollars(result.cost_usd)}"] if result.run_ids else []
    facts += [f"last run {result.run_ids[-1][:8]}"] if result.run_ids else []
    state = render.styled(f"{result.state:<7}", _COLOURS[result.state])
    about = render.styled(f"  ({', '.join(facts)})", "dim") if facts else ""
    render.echo(f"{state} {render.one_line(result.name)}{about}")
    for text in (*result.notes, *result.failures):
        if result.state == "error":
            click.echo(f"reflight: {printable(text)}", err=True)
        else:
            render.echo(textwrap.indent(printable(text), " " * 8))

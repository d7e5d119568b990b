"""`reflight impact`"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import click

from reflight_otel.api.notices import notify
from reflight_otel.capture.settings import Settings
from reflight_otel.cli import render
from reflight_otel.cli.impact_report import as_document, print_impact
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.cli.run_options import (
    agent_option,
    allow_options,
    match_option,
    redact_option,
    volatile_option,
)
from reflight_otel.cli.scope_options import name_option, since_option
from reflight_otel.harness.executors import executor_for
from reflight_otel.harness.impact import TIMEOUT_S, Plan, Survey, choose_runs
from reflight_otel.harness.impact_live import Trial, sample_of, try_live
from reflight_otel.replay.options import Options
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout

_COUNT = click.IntRange(min=1)


@click.command("impact")
@click.option("--where", metavar="SQL", help="Only the runs that meet this condition on `runs`.")
@name_option
@since_option
@click.option("--limit", type=_COUNT, metavar="N", help="Only the newest N of them.")
@click.option(
    "--live",
    type=_COUNT,
    metavar="N",
    help="Fork N runs of each group. Models are called and tools run for real.",
)
@click.option(
    "--max-cost", "max_cost_usd", type=float, metavar="USD", help="Kill each fork at this cost."
)
@agent_option
@match_option
@allow_options
@volatile_option
@redact_option
@click.option("-j", "--jobs", type=_COUNT, metavar="J", help="Replays at once. [default: 1]")
@click.option("--scheduler", metavar="ADDRESS", help="Replay on this Dask cluster.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=TIMEOUT_S,
    metavar="SECONDS",
    help=f"For each run. [default: {TIMEOUT_S:g}]",
)
@click.option("--cold", is_flag=True, help="Start Python afresh for each run.")
@json_option
@store_option
@click.argument("command", metavar="[-- CMD...]", nargs=-1, type=click.UNPROCESSED)
def command(
    command: tuple[str, ...],
    where: str | None,
    name: str | None,
    since: datetime | None,
    limit: int | None,
    live: int | None,
    max_cost_usd: float | None,
    agent: str | None,
    volatile: tuple[str, ...],
    redact: tuple[str, ...],
    jobs: int | None,
    scheduler: str | None,
    timeout: float,
    cold: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Replay stored runs against today's code, and group those that diverge by cause.

    It costs nothing: no model is called and no tool runs. Each run's command is the recorded one,
    unless you give another. Exits with 1 if any run diverges, and with 2 if none can be replayed.

    \b
      reflight impact --since 7d
      reflight impact --where "verdict = 'pass'" --agent support.agent:answer
      reflight impact --live 3                # and how do three runs of each group end now?
    """
    plan = Plan(
        layout=Layout.find(),
        command=command,
        agent=agent,
        options=Options.from_environment().override(**given),
        settings=Settings.from_environment().override(
            volatile=volatile, redact=redact, max_cost_usd=max_cost_usd
        ),
        timeout_s=timeout,
        warm=not cold,
    )
    run_ids = choose_runs(plan.layout, where=where, name=name, since=since, limit=limit)
    trials: dict[str, Trial] = {}
    # Runs share their folder, so they go one at a time unless that is known to be safe.
    with executor_for(jobs or (0 if scheduler else 1), scheduler) as executor:
        survey = Survey(plan, executor)
        with _progress("replaying", len(run_ids)) as advance:
            impact = survey.replay(run_ids, advance)
        if live and impact.diverged and not impact.not_reached:
            sample = [run_id for group in impact.diverged for run_id in sample_of(group, live)]
            notify(f"forking {render.count_of(len(sample), 'run')} live")
            with _progress("forking", len(sample)) as advance:
                trials = try_live(survey, sample, advance)
    if as_json:
        render.print_json(as_document(impact, trials))
    else:
        print_impact(impact, trials)
    if impact.not_reached:
        sys.exit(130)
    if not (impact.matched or impact.matched_in_part or impact.diverged):
        raise ReflightError("no run could be replayed, so nothing was checked")
    sys.exit(1 if impact.diverged else 0)


@contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    hidden = not sys.stderr.isatty()
    with click.progressbar(
        length=total, label=label, file=sys.stderr, show_pos=True, hidden=hidden
    ) as bar:
        yield lambda: bar.update(1)

"""Recurring failures, spend and diffs, for the commands and the pages alike."""

from datetime import datetime

from reflight_otel.analysis.diff import RunDiff, diff_runs
from reflight_otel.api.access import reading
from reflight_otel.api.pricing import Pricing
from reflight_otel.api.store import load_recording
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.reports import Costs, Failure
from reflight_otel.store import reports


def failures(
    layout: Layout, *, since: datetime | None = None, name: str | None = None
) -> list[Failure]:
    """Failures before warnings, and the most frequent first. `name` is a run's or an agent's."""
    with reading(layout) as connection:
        return reports.failures(connection, reports.Scope(since, name))


def costs(layout: Layout, *, since: datetime | None = None, name: str | None = None) -> Costs:
    with reading(layout) as connection:
        return reports.costs(connection, reports.Scope(since, name))


def diff(a: str, b: str, layout: Layout) -> RunDiff:
    """Each is a RUN, as on the command line."""
    (first, _), (second, _) = load_recording(a, layout), load_recording(b, layout)
    return diff_runs(first, second, Pricing(layout).prices)

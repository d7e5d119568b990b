"""Makes `last` mean a run that was just imported, which may have started long ago."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.run import RunSummary


class Import(NamedTuple):
    run_id: str
    at_ns: int


def note_import(layout: Layout, runs: Sequence[RunSummary]) -> None:
    """In a file, since a SQL shell may hold the database."""
    if runs:
        newest = max(runs, key=lambda run: (run.started_at, run.run_id))
        with suppress(OSError):
            layout.last_import.write_text(f"{time.time_ns()} {newest.run_id}", encoding="utf-8")


def last_import(layout: Layout) -> Import | None:
    try:
        at_ns, run_id = layout.last_import.read_text(encoding="utf-8").split(" ", 1)
        return Import(run_id, int(at_ns))
    except (OSError, ValueError):
        return None

"""Turns what a user typed for RUN into a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reflight_otel.api.access import reading, reading_recording
from reflight_otel.api.last_import import last_import
from reflight_otel.api.rows import span_of
from reflight_otel.exporters.events import FILE_NAME
from reflight_otel.schemas.errors import RunNotFound
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording
from reflight_otel.store import reads
from reflight_otel.store.database import Connection


def resolve(connection: Connection, ref: str, layout: Layout) -> str:
    """The id of a stored run."""
    imported = last_import(layout) if ref == "last" else None
    if imported and reads.is_latest(connection, imported.run_id, imported.at_ns):
        return imported.run_id
    if run_id := reads.find_run(connection, ref):
        return run_id
    if ref.endswith(".jsonl") and not os.path.exists(ref):
        raise RunNotFound(f"there is no recording file {ref}")
    if reads.find_run(connection, "last") is None:
        raise RunNotFound(
            f"no run {ref!r}: there are no runs in {layout.root}. Record one with "
            "`reflight record -- CMD`, or name another store with --dir"
        )
    near = " or ".join(map(repr, reads.near_names(connection, ref)))
    hint = f"Did you mean {near}?" if near else "`reflight runs` lists them."
    raise RunNotFound(f"no run in {layout.root} has the name or id {ref!r}. {hint}")


def stored_recording(connection: Connection, run_id: str) -> tuple[Recording, bool]:
    """With whether every span of it was recorded into this store."""
    rows, tables = reads.span_rows(connection, run_id), reads.chunk_tables(connection, run_id)
    spans = tuple(span_of(row, tables) for row in rows)
    return Recording(run_id, spans), all(row["is_local"] for row in rows)


def recording_in_file(ref: str, layout: Layout) -> Recording | None:
    """From a file in any format that can be imported, or from Reflight's folder for a run.

    A run is often named after a file, such as its script, so a bare name is a run first.
    """
    path = Path(ref, FILE_NAME) if os.path.isdir(ref) else Path(ref)
    if not os.path.isfile(path):
        return None
    if not ref.endswith(".jsonl") and os.sep not in ref:
        with reading(layout) as connection:
            if reads.find_run(connection, ref):
                return None
    from reflight_otel.importers.files import read_run  # Protobuf is slow to import.

    return read_run(path)


@contextmanager
def opened(ref: str, layout: Layout) -> Iterator[tuple[Connection, str]]:
    """A store that holds the run, be it in a file, and the run's id."""
    if recording := recording_in_file(ref, layout):
        with reading_recording(recording, layout) as connection:
            yield connection, resolve(connection, "last", layout)
    else:
        with reading(layout) as connection:
            yield connection, resolve(connection, ref, layout)

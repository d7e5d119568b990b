"""A passing store that holds some runs and nothing of the others."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from reflight_otel.api.access import reading
from reflight_otel.api.lookup import recording_in_file, resolve
from reflight_otel.schemas.layout import Layout
from reflight_otel.store import reads
from reflight_otel.store.database import translated
from reflight_otel.store.excerpt import copy_runs


@contextmanager
def excerpt(layout: Layout, refs: Sequence[str], newest: int | None) -> Iterator[Layout]:
    """Of the RUNs in `refs`, or else of the `newest` runs."""
    files = {ref: found for ref in refs if (found := recording_in_file(ref, layout))}
    with translated(layout.root):
        folder = tempfile.TemporaryDirectory(prefix="reflight-")
    with folder:
        copy = Layout(Path(folder.name))
        with suppress(OSError):
            shutil.copyfile(layout.root / "prices.json", copy.root / "prices.json")
        with reading(layout) as connection:
            run_ids = [resolve(connection, ref, layout) for ref in refs if ref not in files]
            if not refs:
                resolve(connection, "last", layout)  # It explains an empty store.
                run_ids = [run.run_id for run in reads.summaries(connection, limit=newest)]
            copy_runs(connection, run_ids, copy.database)
        if files:
            from reflight_otel.api.importing import import_spans  # Protobuf is slow to import.

            import_spans([span for run in files.values() for span in run.spans], copy)
        yield copy

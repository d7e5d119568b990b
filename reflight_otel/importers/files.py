"""Finds the files to import, and tells their formats by their content."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Final

from reflight_otel.exporters.events import FILE_NAME
from reflight_otel.exporters.line_reader import load
from reflight_otel.exporters.recording_file import spans_in
from reflight_otel.importers import claude_code, otlp_files, reflight_events
from reflight_otel.importers.assemble import assemble
from reflight_otel.importers.foreign import convert_trace
from reflight_otel.schemas.errors import FormatError
from reflight_otel.schemas.json_files import Entry, broken, json_entries, read_file, read_stream
from reflight_otel.schemas.span import Recording, Span
from reflight_otel.store import parquet

STDIN: Final = "-"
_SUFFIXES: Final = {".jsonl", ".ndjson", ".json", ".pb", ".binpb", ".otlp", ".parquet"}
_PACKED: Final = (".gz", ".zst")
_LINES_TO_TELL_BY: Final = 20
_FORMATS: Final = (
    "a recording, OTLP JSON or protobuf, exported Parquet, Reflight's events.jsonl or "
    "Claude Code's stream-json"
)


class UnknownFormat(FormatError):
    """The file is sound, for all that is known, but holds something else."""


def read_paths(paths: Iterable[str], skipped: Callable[[str], None]) -> list[Span]:
    """All or nothing. In a folder, a file of another kind is passed over and told to `skipped`."""
    spans: list[Span] = []
    for given in paths:
        if given == STDIN:
            data = read_stream(sys.stdin.buffer, "standard input")
            spans += read_data(data, "standard input", "stdin", time.time_ns())
        elif os.path.isdir(given):
            spans += _read_folder(Path(given), skipped)
        else:
            spans += _read_path(Path(given))
    return spans


def read_run(path: Path) -> Recording:
    """The one run in a file, without the store."""
    found, by_trace = assemble(_read_path(path)), defaultdict(list)
    for span in found.others:
        by_trace[span.trace_id].append(span)
    runs = found.runs or [run for trace in by_trace.values() if (run := convert_trace(trace))]
    if len(runs) != 1:
        advice = "; `reflight import` it, and name one of them" if runs else ""
        raise FormatError(f"{path} holds {len(runs) or 'no'} runs{advice}")
    return runs[0]


def read_data(data: bytes, name: str, run_name: str, saved_ns: int) -> list[Span]:
    """`name` is what errors call the file. The rest is for formats that do not say."""
    data = otlp_files.without_zstd(data, name)
    if (spans := otlp_files.read_binary(data, name)) is not None:
        return spans
    rest = json_entries(data, name)
    head = list(islice(rest, _LINES_TO_TELL_BY))
    entries = chain(head, rest)
    for _, value in head:
        if isinstance(value, dict) and {"format", "span_id"} <= value.keys():
            return list(spans_in(entries, name))
        if otlp_files.is_request(value):
            return otlp_files.read_requests(entries, name)
        if reflight_events.is_event(value):
            return reflight_events.read_events(entries, name, run_name)
        if claude_code.is_transcript_line(value):
            return claude_code.read_transcript(entries, name, run_name, saved_ns)
    raise UnknownFormat(f"{name} is not {_FORMATS}" if head else f"{name} is empty")


def _read_folder(folder: Path, skipped: Callable[[str], None]) -> list[Span]:
    spans = []
    for path in _candidates(folder):
        try:
            spans += _read_path(path)
        except UnknownFormat as error:
            if path.suffix != ".parquet":  # An export's other tables repeat its records.
                skipped(f"skipped a file: {error}")
    if not spans:
        raise FormatError(f"{folder} holds nothing to import: no file in it is {_FORMATS}")
    return spans


def _candidates(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise FormatError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if _unpacked(path).suffix.lower() in _SUFFIXES and path.is_file():
                yield path


def _read_path(path: Path) -> list[Span]:
    if parquet.is_parquet(path):
        if (lines := parquet.read_records(path)) is None:
            raise UnknownFormat(f"{path} is not the records table; import the exported folder")
        return list(spans_in(_parsed(lines, path), str(path)))
    data = read_file(path)
    return read_data(data, str(path), _run_name(path), path.stat().st_mtime_ns)


def _parsed(lines: Iterable[str], path: Path) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        try:
            yield Entry(f"row {number}", load(line))
        except FormatError as error:
            raise broken(str(path), f"row {number}", error) from None


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in _PACKED else path


def _run_name(path: Path) -> str:
    """Reflight names a run by its folder."""
    path = _unpacked(Path(os.path.abspath(path)))
    return path.parent.name if path.name == FILE_NAME else path.stem

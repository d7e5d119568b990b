"""The first half of the fold: journal lines to batches of rows. It needs no database."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from reflight_otel.api.columns import full_row
from reflight_otel.exporters.journal_files import Writer
from reflight_otel.exporters.line_reader import (
    Line,
    NewerFormat,
    Reference,
    load,
    parse_line,
    parse_start,
)
from reflight_otel.providers.prices import Prices
from reflight_otel.schemas.errors import FormatError
from reflight_otel.store.cells import Offset
from reflight_otel.store.packed import Packed


class Batch(NamedTuple):
    rows: Packed
    offsets: Mapping[str, Offset]
    """How far every segment has been read, with this batch."""
    problems: Sequence[str]
    """The lines that were skipped."""
    left: Mapping[str, str]
    """The writers that could not be read to the end, and why."""
    is_last: bool


@dataclass(frozen=True, slots=True)
class Backlog:
    writers: Sequence[Writer]
    offsets: Mapping[str, Offset]
    prices: Prices | None
    batch_bytes: int

    def batches(self) -> Iterator[Batch]:
        """At least one."""
        offsets, left = dict(self.offsets), dict[str, str]()
        lines, size = Lines(self.prices), 0
        for writer, segment in ((w, segment) for w in self.writers for segment in w.segments):
            if writer.name in left:
                continue
            name, source = segment.path.name, Source(writer.name, writer.is_local, segment.path)
            position, number = offsets.get(name, (0, 0))
            for text in segment.lines(position):
                try:
                    if not text.isspace():
                        lines.add(text, source, number + 1)
                except NewerFormat as error:
                    left[writer.name] = (
                        f"left {segment.path} unread from line {number + 1}: {error}"
                    )
                    break
                position, number, size = position + len(text), number + 1, size + len(text)
                if size > self.batch_bytes:
                    offsets[name] = Offset(position, number)
                    yield Batch(lines.finish(), dict(offsets), lines.problems, {}, is_last=False)
                    lines, size = Lines(self.prices), 0
            if position:
                offsets[name] = Offset(position, number)
        yield Batch(lines.finish(), offsets, lines.problems, left, is_last=True)


class Source(NamedTuple):
    writer: str
    is_local: bool
    file: Path | str


class Lines:
    """Makes rows of lines. A span's start is put aside, since its end nearly always follows."""

    def __init__(self, prices: Prices | None) -> None:
        self.problems: list[str] = []
        self._prices, self._rows = prices, Packed()
        self._started: dict[tuple[str, str, str], tuple[Any, Source, int]] = {}

    def add(self, text: bytes, source: Source, number: int) -> None:
        """Raises only `NewerFormat`."""
        try:
            if start := parse_start(document := load(text)):
                self._add_chunks(start.run_id, start.request, source)
                self._started[source.writer, start.trace_id, start.span_id] = (
                    document,
                    source,
                    number,
                )
            else:
                span, request = line = parse_line(document)
                self._add_chunks(span.run_id, request, source)
                self._started.pop((source.writer, span.trace_id, span.span_id), None)
                self._add_span(line, source)
        except NewerFormat:
            raise
        except FormatError as error:
            self._skip(source, number, error)

    def finish(self) -> Packed:
        for document, source, number in self._started.values():
            try:
                self._add_span(parse_line(document), source)
            except FormatError as error:
                self._skip(source, number, error)
        return self._rows

    def _skip(self, source: Source, number: int, error: FormatError) -> None:
        self.problems.append(f"skipped line {number} of {source.file}: {error}")

    def _add_chunks(self, run_id: str | None, request: Reference | None, source: Source) -> None:
        if request and request.chunks:
            self._rows.add_chunks(run_id, _table_name(source, run_id, request), request.chunks)

    def _add_span(self, line: Line, source: Source) -> None:
        span, request = line
        row = full_row(span, self._prices)
        row["writer"], row["is_local"] = source.writer, source.is_local
        if request:
            row["chunk_table"] = _table_name(source, span.run_id, request)
            row["ranges"] = request.ranges
        self._rows.add_span(row)


def _table_name(source: Source, run_id: str | None, request: Reference) -> str:
    """Unique in the store, whatever a line calls its table."""
    return f"{source.writer}/{run_id}/{request.table}"

"""The fold: journal lines, then costs and findings, then the store."""

from collections.abc import Callable, Collection, Sequence
from typing import Final

from reflight_otel.api.columns import full_row
from reflight_otel.api.notices import notify
from reflight_otel.api.pricing import Pricing
from reflight_otel.api.review import review
from reflight_otel.exporters.journal_files import Segment, Writer
from reflight_otel.exporters.line_reader import Line, NewerFormat, load, parse_line
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.errors import FormatError
from reflight_otel.store import reads, writes
from reflight_otel.store.cells import Row
from reflight_otel.store.database import Connection, transaction
from reflight_otel.store.writes import Offset

BATCH_BYTES = 24 * 2**20
_PROBLEMS_SHOWN: Final = 5


class Fold:
    """Gathers lines, and commits them in batches together with how far each journal was read."""

    def __init__(
        self, connection: Connection, pricing: Pricing, report: Callable[[str], None] = notify
    ) -> None:
        self._connection, self._pricing, self._report = connection, pricing, report
        self._offsets: dict[str, Offset] = {}
        self._lines: dict[tuple[str, str, str], Line] = {}
        self._chunks: list[Row] = []
        self._local: set[str] = set()
        self._problems: list[str] = []
        self._size = 0

    def journals(self, writers: Sequence[Writer]) -> list[Writer]:
        """Returns the writers that were read to the end."""
        names = {segment.path.name for writer in writers for segment in writer.segments}
        stored = writes.read_offsets(self._connection)
        self._offsets = {name: offset for name, offset in stored.items() if name in names}
        self._local = {writer.name for writer in writers if writer.is_local}
        # A dead writer counts as alive until the last batch, so no run is judged half read.
        unread = {writer.name for writer in writers}
        done = [w for w in writers if all(self._read(w, s, unread) for s in w.segments)]
        self.commit({writer.name for writer in writers if writer.is_alive})
        return done

    def add(self, line: Line, writer: str) -> None:
        span, request = line
        if request:
            table, run_id = _table_name(writer, line), span.run_id
            for chunk_id, text in request.chunks:
                self._chunks.append(
                    {"run_id": run_id, "chunk_table": table, "id": chunk_id, "text": text}
                )
        held = self._lines.get(key := (writer, span.trace_id, span.span_id))
        if held is None or held.span.end_ns is None:
            self._lines[key] = line

    def commit(self, live: Collection[str]) -> None:
        rows = [self._row(line, writer) for (writer, _, _), line in self._lines.items()]
        touched = {row["run_id"] for row in rows if row.get("run_id") is not None}
        with transaction(self._connection):
            if self._pricing.has_changed(self._connection):
                touched |= self._pricing.price_unknown_calls(self._connection)
            writes.add_spans(self._connection, rows, self._chunks)
            if rows and reads.any_other_spans(self._connection):
                # The importers are slow to load, and most stores hold only our own spans.
                from reflight_otel.api.adoption import adopt_traces

                touched |= adopt_traces(self._connection, rows, self._pricing)
            review(self._connection, writes.summarize(self._connection, touched, live))
            if self._size:
                writes.write_offsets(self._connection, self._offsets)
        for problem in self._problems[:_PROBLEMS_SHOWN]:
            self._report(problem)
        if len(self._problems) > _PROBLEMS_SHOWN:
            self._report(f"skipped {len(self._problems) - _PROBLEMS_SHOWN:,} more broken lines")
        self._lines, self._chunks, self._problems, self._size = {}, [], [], 0

    def _read(self, writer: Writer, segment: Segment, live: Collection[str]) -> bool:
        name = segment.path.name
        position, number = self._offsets.get(name, (0, 0))
        for text in segment.lines(position):
            position, number = position + len(text), number + 1
            try:
                if text.strip():
                    self.add(parse_line(load(text)), writer.name)
            except NewerFormat as error:
                notify(f"left {segment.path} unread from line {number}: {error}")
                return False
            except FormatError as error:
                self._problems.append(f"skipped line {number} of {segment.path}: {error}")
            self._offsets[name] = Offset(position, number)
            self._size += len(text)
            if self._size > BATCH_BYTES:
                self.commit(live)
        return True

    def _row(self, line: Line, writer: str) -> Row:
        span, request = line
        prices = self._pricing.prices if span.kind == Kind.LLM else None
        row = full_row(span, prices)
        row["writer"], row["is_local"] = writer, writer in self._local
        if request:
            row["chunk_table"], row["ranges"] = _table_name(writer, line), request.ranges
        return row


def _table_name(writer: str, line: Line) -> str:
    """Unique in the store, whatever a line calls its table."""
    return f"{writer}/{line.span.run_id}/{line.request.table if line.request else ''}"

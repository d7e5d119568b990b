"""Appends spans to this process's journal. It runs on the agent's thread and never opens DuckDB.

A writer holds `<writer>.lock` by flock for as long as it lives, and appends to numbered segments,
`<writer>.<n>.jsonl`, so that a server's journal can be deleted as it is folded.
"""

import fcntl
import os
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from reflight_otel.exporters.chunks import Chunked, ChunkTable
from reflight_otel.exporters.lines import encode_line, repeating_request
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.payload import Payload
from reflight_otel.schemas.span import Span

LOCAL: Final = "local"
"""How a writer's name ends when its spans were recorded here."""
SEGMENT_BYTES = 8 * 2**20
_TABLE_BYTES: Final = 64 * 2**20
_TABLES: Final = 1024


@dataclass(slots=True)
class _Run:
    name: str = field(default_factory=lambda: os.urandom(8).hex())
    table: ChunkTable = field(default_factory=ChunkTable)
    in_flight: dict[str, tuple[Payload, Chunked]] = field(default_factory=dict)

    def chunk(self, span: Span, request: Payload) -> Chunked | None:
        started = self.in_flight.pop(span.span_id, None)
        if started and started[0] is request:
            return started[1]
        chunked = self.table.add(request)
        if chunked and span.end_ns is None:
            self.in_flight[span.span_id] = (request, Chunked(chunked.ranges, []))
        return chunked


class Journal:
    """A thread-safe `Sink`. Raises `OSError` when it cannot write, and is sound afterwards.

    `local=False` is for spans from elsewhere, whose recorded command must never be run.
    """

    def __init__(self, layout: Layout, *, local: bool = True) -> None:
        self._layout = layout
        self._origin = LOCAL if local else "foreign"
        self._writer = ""
        self._lock_fd: int | None = None
        self._fd: int | None = None
        self._segments = self._written = 0
        self._torn = False
        self._runs: dict[str | None, _Run] = {}
        self._reset_queue()

    def start(self, span: Span) -> None:
        self._append(span)

    def end(self, span: Span) -> None:
        self._append(span)

    def close(self) -> None:
        """Mark the journal as finished. A later span opens a new one."""
        with self._mutex:
            self._release()

    def after_fork(self) -> None:
        """Call in the child. Closing its copy of a descriptor leaves the parent's lock held."""
        self._reset_queue()
        self._release()

    def _reset_queue(self) -> None:
        self._mutex = threading.RLock()
        self._queue: deque[Span] = deque()
        self._busy = False

    def _append(self, span: Span) -> None:
        # A finalizer or signal handler can end a span in the middle of a write on this thread.
        with self._mutex:
            self._queue.append(span)
            while self._queue and not self._busy:
                try:
                    self._busy = True
                    self._record(self._queue.popleft())
                finally:
                    self._busy = False

    def _record(self, span: Span) -> None:
        is_boundary = span.kind in (Kind.RUN, Kind.PART)
        try:
            if is_boundary and self._fd is not None and os.fstat(self._fd).st_nlink == 0:
                self._release()  # The store was deleted under a long-lived process.
            self._write(self._encode(span))
        except BaseException:
            self._runs.pop(span.run_id, None)  # Its newest chunks may not have been written.
            raise
        if is_boundary and span.end_ns is not None:
            self._runs.pop(span.run_id, None)

    def _encode(self, span: Span) -> bytes:
        if (request := repeating_request(span)) is None:
            return encode_line(span)
        run = self._runs.pop(span.run_id, None) or _Run()
        if run.table.size > _TABLE_BYTES and run.table.size > 8 * request.size:
            run = _Run()  # An endless script must not hold all that it ever sent.
        self._runs[span.run_id] = run
        if len(self._runs) > _TABLES:
            del self._runs[next(iter(self._runs))]
        return encode_line(span, run.chunk(span, request), run.name)

    def _write(self, line: bytes) -> None:
        fd = self._fd
        if fd is None or self._written >= SEGMENT_BYTES:
            fd = self._next_segment()
        rest = b"\n" + line if self._torn else line
        while rest:
            count = os.write(fd, rest)
            self._torn = count < len(rest)
            self._written += count
            rest = rest[count:]

    def _next_segment(self) -> int:
        if self._lock_fd is None or os.fstat(self._lock_fd).st_nlink == 0:
            self._become_writer()
        path = self._layout.journals / f"{self._writer}.{self._segments}.jsonl"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        previous, self._fd = self._fd, fd
        self._segments, self._written, self._torn = self._segments + 1, 0, False
        _close(previous)
        return fd

    def _become_writer(self) -> None:
        self._layout.create()
        writer = f"{time.time_ns():x}-{os.getpid()}-{os.urandom(4).hex()}-{self._origin}"
        # Locked before it has its name, or a fold could take this writer for dead.
        unnamed = self._layout.journals / f"{writer}.new"
        fd = os.open(unnamed, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            unnamed.rename(unnamed.with_suffix(".lock"))
        except OSError:
            _close(fd)
            unnamed.unlink(missing_ok=True)
            raise
        _close(self._lock_fd)
        self._writer, self._lock_fd, self._segments = writer, fd, 0

    def _release(self) -> None:
        descriptors, self._fd, self._lock_fd = (self._fd, self._lock_fd), None, None
        self._runs = {}
        for fd in descriptors:
            _close(fd)


def _close(fd: int | None) -> None:
    if fd is not None:
        with suppress(OSError):
            os.close(fd)

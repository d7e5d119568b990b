"""A replay's progress, shared by all of its processes through one file.

The file holds a byte for each step (taken or not), a byte for each event (happened or not), a few
flags, and after those a log of JSON lines.
"""

import fcntl
import json
import mmap
import os
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reflight_otel.replay.index import Index

_STOPPED, _LIVE, _FLAGS = 0, 1, 2
_WITHHELD = 2


class Board:
    def __init__(self, index: Index, path: Path | None = None) -> None:
        """Without a path, only forked children share it."""
        self._events = _FLAGS + index.steps
        self._size = self._events + len(index.events)
        if path is None:
            self._file, name = tempfile.mkstemp()
            os.unlink(name)
        else:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self._file).atexit = False
        if not os.fstat(self._file).st_size:
            # Written out, since touching a hole on a full disk kills the process.
            os.write(self._file, bytes(self._size))
        self._map = mmap.mmap(self._file, self._size)
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._cursor = self._events
        self._counted_to, self._counts = self._size, Counter[bytes]()

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self._pid != os.getpid():
            self._lock, self._pid = threading.RLock(), os.getpid()
        with self._lock:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)

    def is_taken(self, step: int) -> bool:
        return bool(self._map[_FLAGS + step])

    def take(self, step: int) -> None:
        self._map[_FLAGS + step] = 1

    def withhold(self, step: int) -> None:
        """Put a step that has not been served beyond a fork's reach."""
        self._map[_FLAGS + step] = self._map[_FLAGS + step] or _WITHHELD

    def is_withheld(self, step: int) -> bool:
        return self._map[_FLAGS + step] == _WITHHELD

    def mark(self, event: int) -> None:
        self._map[self._events + event] = 1

    def next_due(self) -> int:
        """The first event that has not happened."""
        found = self._map.find(b"\0", self._cursor)
        self._cursor = found = self._size if found < 0 else found
        return found - self._events

    @property
    def stopped(self) -> bool:
        return bool(self._map[_STOPPED])

    def stop(self, entry: dict[str, Any]) -> None:
        """Only the first stop counts: later ones are its consequences."""
        if not self.stopped:
            self.log("stop", entry)
            self._map[_STOPPED] = 1

    @property
    def live(self) -> bool:
        """A fork has left the recording."""
        return bool(self._map[_LIVE])

    def go_live(self) -> None:
        self._map[_LIVE] = 1

    def log(self, kind: str, value: Any) -> None:
        with self.locked():
            self._append(kind, value)

    def tally(self, kind: str, value: Any) -> int:
        """Log it, and tell how often all processes together now have."""
        with self.locked():
            line = self._append(kind, value)
            end = os.fstat(self._file).st_size
            news = os.pread(self._file, end - self._counted_to, self._counted_to)
            self._counts.update(news.splitlines(keepends=True))
            self._counted_to = end
            return self._counts[line]

    def _append(self, kind: str, value: Any) -> bytes:
        line = json.dumps([kind, value]).encode() + b"\n"
        os.pwrite(self._file, line, os.fstat(self._file).st_size)
        return line

    def entries(self, kind: str) -> list[Any]:
        with self.locked():
            log = os.pread(self._file, os.fstat(self._file).st_size - self._size, self._size)
        return [value for found, value in map(json.loads, log.splitlines()) if found == kind]

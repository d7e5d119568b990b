"""Tells whether a SQLite database was written to. SQLite opens its files where no hook sees it."""

import os
from contextlib import suppress


def state_of(path: str) -> list[int]:
    """A reader makes and removes an empty write-ahead log, which therefore counts as none."""
    state = []
    for file in (path, f"{path}-wal"):
        with suppress(OSError, ValueError):
            if os.path.isfile(file) and (stat := os.stat(file)).st_size:
                state += [stat.st_size, stat.st_mtime_ns]
    return state

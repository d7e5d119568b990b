"""Finds and ends everything that a process has started, directly or not."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Final, NamedTuple

_PR_SET_CHILD_SUBREAPER: Final = 36
_GRACE_S: Final = 2.0
_PATIENCE_S: Final = 5.0
_POLL_S: Final = 0.02


class _Process(NamedTuple):
    pid: int
    parent: int
    group: int


def adopt_orphans() -> bool:
    """On Linux, a daemon that leaves its parent and its session then stays our descendant."""
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


def end_descendants(groups: Collection[int] = ()) -> None:
    """SIGTERM comes first, on which a recording process seals its run. `groups` are ours too."""
    found = descendants(groups)
    _signal(found, signal.SIGTERM)
    kill_at = time.monotonic() + _GRACE_S
    while found and time.monotonic() < kill_at + _PATIENCE_S:
        time.sleep(_POLL_S)
        found = descendants(groups)
        if time.monotonic() > kill_at:
            _signal(found, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    _signal({pid, *descendants(of=pid)}, signal.SIGKILL)


def descendants(groups: Collection[int] = (), *, of: int | None = None) -> set[int]:
    root = of or os.getpid()
    living = list(_from_proc() if os.path.exists("/proc/self/stat") else _from_ps())
    found = {root} | {process.pid for process in living if process.group in groups}
    while more := {process.pid for process in living if process.parent in found} - found:
        found |= more
    return found - {root}


def _signal(pids: Collection[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _from_proc() -> Iterator[_Process]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent, group, *_ = file.read().rpartition(b")")[2].split()
            if state != b"Z":
                yield _Process(int(name), int(parent), int(group))


def _from_ps() -> Iterator[_Process]:
    command = ["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat="]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ps:
        for pid, parent, group, state in map(str.split, ps.communicate()[0].splitlines()):
            if int(pid) != ps.pid and not state.startswith("Z"):
                yield _Process(int(pid), int(parent), int(group))

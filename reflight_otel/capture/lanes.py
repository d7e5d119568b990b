"""Names for threads and tasks that are the same from one run of a program to the next."""

import asyncio
import gc
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from reflight_otel.capture.flow import running_loop

_LONGEST_PATH = 120


class Lane:
    """A thread, task or work item, named by its position among those that its parent started."""

    __slots__ = (
        "_started",
        "born",
        "calls",
        "done",
        "origin",
        "path",
        "site",
        "state",
        "task",
        "thread",
    )

    def __init__(self, path: str = "", origin: object = None) -> None:
        self.path = path
        self.origin = origin or object()
        """Shared by all lanes that descend from one root."""
        self.done: Callable[[], bool] = _never
        self.born = time.monotonic()
        self.thread = threading.get_ident()
        self.task: Callable[[], asyncio.Task[Any] | None] | None = None
        self.calls = 0
        self.site: str | None = None
        """The user's line that started it."""
        self.state: dict[Any, Any] = {}
        """For whoever keeps something per lane; it is freed with the lane."""
        self._started: Counter[str] | None = None

    def is_on_this_thread(self) -> bool:
        """False on a thread that merely borrows the lane, having been started unobserved."""
        return self.thread == threading.get_ident()

    def is_asleep(self) -> bool:
        """Whether it is in a `sleep` of its own choosing, as far as can be seen."""
        if task := self.task and self.task():
            step: Any = task.get_coro()
            while hasattr(getattr(step, "cr_await", None), "cr_code"):
                step = step.cr_await
            return getattr(step, "cr_code", None) is asyncio.sleep.__code__
        frame = thread_frames().get(self.thread)
        return frame is not None and "sleep" in frame.f_code.co_names and not self.done()

    def spawn(self, kind: str) -> "Lane":
        """Kinds count apart, as pools start their threads at unrepeatable moments."""
        if self._started is None:
            self._started = Counter()
        name = f"{kind}{self._started[kind]}"
        self._started[kind] += 1
        # A task that starts its own successor would otherwise grow its path for ever.
        return Lane(f"{self.path}.{name}".lstrip(".")[-_LONGEST_PATH:], self.origin)


def thread_frames() -> dict[int, FrameType]:
    """Python 3.11 holds a lock here, and deadlocks if a collection runs a finalizer meanwhile."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _never() -> bool:
    return False


class _ThreadLane(threading.local):
    lane: Lane | None = None


of_thread = _ThreadLane()
of_task: "WeakKeyDictionary[asyncio.Future[Any], Lane]" = WeakKeyDictionary()


def current_lane(root: Lane) -> Lane:
    """The running task's or thread's lane, if it descends from `root`, else `root` itself.

    Lanes are not context variables, because frameworks copy one context into many threads.
    """
    loop = running_loop()
    task = asyncio.current_task(loop) if loop else None
    lane = (of_task.get(task) if task else None) or of_thread.lane
    return lane if lane and lane.origin is root.origin else root

"""Waits until the program has done all that it can with the answers that it already has.

Releasing answers in order is not enough to repeat `as_completed`: the thread that got the first
may still be parsing it when the thread that got the second finishes.
"""

import threading
import time
from collections.abc import Collection

from reflight_otel.capture.flow import Flow, running_loop
from reflight_otel.capture.lanes import thread_frames

_GLANCE = 0.001
_LONGEST_GLANCE = 0.05
"""One that took longer met a pause of the whole program, such as a garbage collection."""
_MOST_TURNS = 200
_TURNS_OF_AN_OPAQUE_LOOP = 30


async def until_quiet(flow: Flow, waiting: Collection[int], seconds: float) -> None:
    """`waiting` holds the threads that are themselves waiting for a turn."""
    while True:
        began = time.monotonic()
        await _drain_loop(flow)
        before = _positions(waiting)
        if not before:
            return
        await flow.sleep(_GLANCE)
        # Positions last: reading a thread's state lets it run, and a new one has no position yet.
        busy = any(map(_wants_a_core, before)) or any(
            t.ident is None for t in threading.enumerate()
        )
        still = not busy and before == _positions(waiting)
        seconds -= min(time.monotonic() - began, _LONGEST_GLANCE)
        if still or seconds < 0:
            await _drain_loop(flow)
            return


async def _drain_loop(flow: Flow) -> None:
    if flow.blocks:
        return
    ready = getattr(running_loop(), "_ready", None)
    for _ in range(_TURNS_OF_AN_OPAQUE_LOOP if ready is None else _MOST_TURNS):
        await flow.sleep(0)
        if ready is not None and not ready:
            return


def _positions(waiting: Collection[int]) -> dict[int, tuple[int, int]]:
    """Where each other thread stands, by its id in the operating system."""
    frames = thread_frames()
    frames.pop(threading.get_ident(), None)
    return {
        thread.native_id or 0: (id(frame.f_code), frame.f_lasti)
        for thread in threading.enumerate()
        if thread.ident not in waiting and (frame := frames.get(thread.ident or 0))
    }


def _wants_a_core(thread: int) -> bool:
    """On a busy machine a thread can stand still and yet have work. Linux tells which."""
    try:
        with open(f"/proc/self/task/{thread}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] in (b"R", b"D")
    except OSError:
        return False

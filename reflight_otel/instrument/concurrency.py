"""Carries the run into threads and executors, and gives each thread and task its lane."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import ref

from reflight_otel.capture import lanes
from reflight_otel.capture.flow import begin_stretch
from reflight_otel.capture.lanes import Lane
from reflight_otel.capture.scope import Scope, current, entered, outside_any_run, process_scope
from reflight_otel.instrument.patching import patch


def install() -> None:
    patch("threading", "Thread.start", _start_thread)
    patch("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit)
    patch("asyncio.base_events", "BaseEventLoop.create_task", _create_task)
    patch("asyncio.base_events", "BaseEventLoop._run_once", _turn_of_loop, needed=False)
    patch("asyncio.base_events", "BaseEventLoop.run_forever", _start_of_loop, needed=False)


def carried(work: Callable[..., Any], scope: Scope | None, lane: Lane | None) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        before, lanes.of_thread.lane = lanes.of_thread.lane, lane
        if lane:
            lane.thread = threading.get_ident()
        try:
            with entered(scope):
                return work(*args, **kwargs)
        finally:
            lanes.of_thread.lane = before

    return run


def _nothing_to_carry(scope: Scope | None) -> bool:
    return scope is None and process_scope() is None


def _start_thread(wrapped: Any, thread: Any, args: Any, kwargs: Any) -> Any:
    scope = current()
    if not (_nothing_to_carry(scope) or thread.ident or "run" in vars(thread)):
        lane = scope.spawn("t") if scope else None
        work = carried(thread.run, scope, lane)

        def run() -> None:
            del thread.run  # It would tie the thread to itself, and keep the run in memory.
            try:
                work()
            finally:
                if lane:
                    lane.done = lambda: True

        thread.run = run
    return wrapped(*args, **kwargs)


def _submit(wrapped: Any, _executor: Any, args: Any, kwargs: Any) -> Any:
    scope = current()
    if _nothing_to_carry(scope) or not args or not callable(args[0]):
        return wrapped(*args, **kwargs)
    lane = scope.spawn("w") if scope else None
    with outside_any_run():  # A worker thread started here goes on to serve other runs.
        future = wrapped(carried(args[0], scope, lane), *args[1:], **kwargs)
    if lane:
        lane.done = _done(future)
    return future


def _create_task(wrapped: Any, _loop: Any, args: Any, kwargs: Any) -> Any:
    scope = current()
    if scope is None:
        return wrapped(*args, **kwargs)
    lane = scope.spawn("a")
    task = wrapped(*args, **kwargs)
    lane.done, lane.task = _done(task), ref(task)
    lanes.of_task[task] = lane
    return task


def _start_of_loop(wrapped: Any, _loop: Any, args: Any, kwargs: Any) -> Any:
    begin_stretch()
    return wrapped(*args, **kwargs)


def _turn_of_loop(wrapped: Any, loop: Any, args: Any, kwargs: Any) -> Any:
    if not loop._ready:
        begin_stretch()
    return wrapped(*args, **kwargs)


def _done(future: Any) -> Callable[[], bool]:
    weak = ref(future)
    return lambda: (alive := weak()) is None or alive.done()

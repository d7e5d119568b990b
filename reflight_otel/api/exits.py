"""Notices every way in which a process ends that it can notice, and tells how it ended."""

import atexit
import opcode
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any, NoReturn

from reflight_otel.api.sigterm import on_sigterm
from reflight_otel.capture.lanes import thread_frames
from reflight_otel.instrument.patching import patch

_MOST_SWALLOWED = 100
_os_exit = os._exit
_RETURNS = {opcode.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST")}


@dataclass(frozen=True, slots=True)
class Exit:
    status: int | None
    """Negative for a signal. None after a bare `raise SystemExit`, which no hook is told of."""
    error: BaseException | None = None


class _Process:
    outermost: FrameType | None = None
    asked_status: int | None = None
    exiting_pid = 0
    afterwards: list[Callable[[], None]] | None = None
    """A list while the handlers are running."""


_handlers: list[Callable[[Exit], None]] = []


def on_exit(handler: Callable[[Exit], None]) -> None:
    """Handlers run once, the newest first, also on SIGTERM and `os._exit`."""
    if handler not in _handlers:
        _handlers.append(handler)
    install()
    on_sigterm(_before_sigterm)


@cache
def install() -> None:
    atexit.register(lambda: _run_handlers(_normal_exit()))
    patch("os", "_exit", _before_os_exit)
    patch("sys", "exit", _before_sys_exit)


def watch_program() -> None:
    """Keep the program's outermost frame, which shows afterwards whether it ran to its end."""
    frame = thread_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") in ("__main__", "runpy"):
        _Process.outermost = frame


def _normal_exit() -> Exit:
    frame = _Process.outermost
    if hasattr(sys, "ps1"):
        return Exit(None)
    if frame and frame.f_code.co_code[frame.f_lasti] in _RETURNS:
        return Exit(0)
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if error and traceback and traceback.tb_frame.f_back is None:  # It reached the very top.
        return Exit(-signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1, error)
    return Exit(_Process.asked_status)


def _run_handlers(exit: Exit) -> None:
    if _Process.exiting_pid != os.getpid():
        _Process.afterwards, _Process.exiting_pid = [], os.getpid()
        try:
            for handler in reversed(_handlers):
                handler(exit)
        finally:
            waiting, _Process.afterwards = _Process.afterwards, None
            for action in waiting or ():
                action()


def _before_sigterm(die: Callable[[], None]) -> None:
    """A pool terminates workers that are already leaving, and they must finish their sealing."""
    if _Process.exiting_pid == os.getpid() and (waiting := _Process.afterwards) is not None:
        waiting.append(die)
        return
    try:
        _run_handlers(Exit(-signal.SIGTERM))
    finally:
        die()


def _before_sys_exit(wrapped: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
    if threading.current_thread() is threading.main_thread():
        watch_program()
        status = args[0] if args else None
        _Process.asked_status = (
            status & 0xFF if isinstance(status, int) else int(status is not None)
        )
    return wrapped(*args, **kwargs)


def _before_os_exit(wrapped: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
    try:
        _run_handlers(Exit(next(iter((*args, *kwargs.values())), 0)))
    finally:
        wrapped(*args, **kwargs)


class Swallowed:
    """Ends a program that catches everything and tries again for ever."""

    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end
        self._count = 0

    def __call__(self) -> None:
        self._count += 1
        if self._count > _MOST_SWALLOWED:
            self._end()


def leave_now(status: int) -> NoReturn:
    """The only way to set the exit status from a start-up hook, a thread or an exit handler."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    _os_exit(status)

"""Lists the files that the user's code writes during a replay. It does not prevent them."""

import os
import sys
from functools import cache
from typing import Any
from urllib.parse import unquote

from reflight_otel.capture.policy import Escape
from reflight_otel.capture.scope import current
from reflight_otel.capture.usercode import callers, is_user_frame, path_for_people

_WRITING = os.O_WRONLY | os.O_RDWR
_CONNECT = "sqlite3.connect"
_PATH_ARGUMENT = {"open": 0, "os.rename": 1, "os.remove": 0, "os.truncate": 0, _CONNECT: 0}
_HOUSEKEEPERS = ("importlib", "tempfile", "multiprocessing", "reflight_otel.api", "_pytest")


@cache
def watch() -> None:
    """An audit hook costs a little on each audited event, so a recording process never has it."""
    watched, on_event = frozenset(_PATH_ARGUMENT), _on_event  # It outlives this module's globals.
    sys.addaudithook(lambda event, args: on_event(event, args) if event in watched else None)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and not args[2] & _WRITING:
        return
    path, scope = args[_PATH_ARGUMENT[event]], current()
    if scope is None or not isinstance(path, str | bytes | os.PathLike):
        return
    if (path := os.fsdecode(path)).startswith(("/dev/", "/proc/")):
        return
    for frame in callers():
        if is_user_frame(frame):
            scope.policy.escape(_database(path) if event == _CONNECT else _file(path))
            return
        if str(frame.f_globals.get("__name__")).lstrip("_").startswith(_HOUSEKEEPERS):
            return


def _file(path: str) -> Escape:
    return Escape(kind="file", target=path_for_people(path), site=None)


def _database(name: str) -> Escape:
    if name.startswith("file:"):
        name = unquote(name.removeprefix("file:").partition("?")[0])
    whole = os.path.abspath(name)
    return Escape(kind="database", target=path_for_people(name), site=None, aliases=(whole,))

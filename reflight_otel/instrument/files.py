"""Lists the files that the user's code writes during a replay. It does not prevent them."""

import os
import sys
from functools import cache
from typing import Any

from reflight_otel.capture.policy import Escape
from reflight_otel.capture.scope import current
from reflight_otel.capture.usercode import callers, is_user_frame, path_for_people

_WRITING = os.O_WRONLY | os.O_RDWR
_PATH_ARGUMENT = {"open": 0, "os.rename": 1, "os.remove": 0, "os.truncate": 0}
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
    if scope is None or isinstance(path, int) or os.fsdecode(path).startswith(("/dev/", "/proc/")):
        return
    for frame in callers():
        if is_user_frame(frame):
            scope.policy.escape(Escape(kind="file", target=path_for_people(path), site=None))
            return
        if str(frame.f_globals.get("__name__")).lstrip("_").startswith(_HOUSEKEEPERS):
            return

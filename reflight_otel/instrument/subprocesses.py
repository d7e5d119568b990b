"""Other programs that the user's code starts. A Python that will join the run is given its lane."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from reflight_otel.capture.lanes import Lane
from reflight_otel.capture.policy import Escape
from reflight_otel.capture.scope import Scope, current, entered, process_scope
from reflight_otel.capture.usercode import callers, is_user_frame
from reflight_otel.instrument.patching import patch

PLACE: Final = "_REFLIGHT_PLACE"
"""Tells a child its lane, and the tool call that it runs inside."""
_HANDED_OVER = ("_REFLIGHT_RUN", "_REFLIGHT_REPLAY")
_ON_BEHALF = re.compile(
    r"(subprocess|asyncio|os|anyio|trio|concurrent|threading|contextlib|runpy|reflight_otel)\b"
)
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`\n]")
_POPEN_ENV = 10


def install() -> None:
    patch("subprocess", "Popen.__init__", _popen)
    patch("os", "system", _system)
    patch("os", "posix_spawn", _spawning(1), needed=False)
    patch("os", "posix_spawnp", _spawning(1), needed=False)
    patch("os", "_spawnvef", _spawning(2), needed=False)
    patch("uvloop", "Loop.subprocess_exec", _on_uvloop, needed=False)
    patch("uvloop", "Loop.subprocess_shell", _on_uvloop, needed=False)


def children_join(scope: Scope, environment: Mapping[Any, Any] = os.environ) -> bool:
    """A new Python process starts the recorder only under a launcher, and joins its run."""
    whole = process_scope()
    inherits = all(environment.get(n) == os.environ.get(n) for n in _HANDED_OVER)
    hook = os.environ.get("PYTHONPATH", "").split(os.pathsep)[0]
    launched = os.path.exists(os.path.join(hook, "sitecustomize.py")) and bool(hook)
    keeps_hook = hook in str(environment.get("PYTHONPATH", "")).split(os.pathsep)
    return bool(whole and whole.policy is scope.policy and inherits and launched and keeps_hook)


def starting(scope: Scope, program: str) -> None:
    if not scope.within:
        scope.policy.escape(Escape(kind="subprocess", target=program, site=scope.site()))


def _words(command: Any, shell: bool) -> list[str]:
    single = isinstance(command, str | bytes | os.PathLike)
    words = [os.fsdecode(word) for word in ([command] if single else command)]
    return shlex.split(words[0]) if shell and words else words


def _is_our_python(words: list[str]) -> bool:
    path = shutil.which(words[0]) or ""
    beside_ours = os.path.dirname(os.path.abspath(path)) == os.path.dirname(sys.executable)
    isolated = any(re.fullmatch(r"-[a-zA-Z]*[IES]\w*", flag) for flag in words[1:3])
    return beside_ours and os.path.basename(path).startswith("python") and not isolated


def _by_user() -> bool:
    """Libraries start helpers of their own, such as `uname`, and those are left alone."""
    for frame in callers():
        if is_user_frame(frame):
            return True
        if not _ON_BEHALF.match(str(frame.f_globals.get("__name__"))):
            return False
    return True


def _check(scope: Scope, command: Any, shell: bool, environment: Mapping[Any, Any]) -> bool:
    """True for a Python that will join the run."""
    words = ["sh"]
    with suppress(TypeError, ValueError):
        words = _words(command, shell) or words
    simple = not (shell and _SHELL_SYNTAX.search(str(command)))
    if simple and _is_our_python(words) and children_join(scope, environment):
        return True
    if _by_user():
        # Leading assignments may hold secrets, and are not the program.
        program = next((word for word in words if not (shell and "=" in word)), "sh")
        starting(scope, os.path.basename(program))
    return False


def _popen(wrapped: Any, process: Any, args: Any, kwargs: Any) -> Any:
    scope = current()
    if scope is None or len(args) > _POPEN_ENV:
        return wrapped(*args, **kwargs)
    command = args[0] if args else kwargs.get("args")
    if not isinstance(command, str | bytes | os.PathLike | list | tuple):
        command = None  # An iterator must not be used up here.
    environment = os.environ if kwargs.get("env") is None else kwargs["env"]
    if _check(scope, command, bool(kwargs.get("shell")), environment):
        place = json.dumps([scope.spawn("p").path, scope.within])
        kwargs = {**kwargs, "env": {**environment, PLACE: place}}
    with entered(None):
        return wrapped(*args, **kwargs)


def _system(wrapped: Any, _module: Any, args: Any, kwargs: Any) -> Any:
    if scope := current():
        _check(scope, args[0] if args else kwargs.get("command"), True, os.environ)
    return wrapped(*args, **kwargs)


def _spawning(position: int) -> Any:
    """`position` is that of the argument list, which the environment follows."""

    def wrapper(wrapped: Any, _module: Any, args: Any, kwargs: Any) -> Any:
        if (scope := current()) and len(args) > position + 1:
            command = [args[position - 1], *args[position][1:]]
            _check(scope, command, False, args[position + 1] or os.environ)
        with entered(None):
            return wrapped(*args, **kwargs)

    return wrapper


def _on_uvloop(wrapped: Any, _loop: Any, args: Any, kwargs: Any) -> Any:
    if scope := current():
        shell = wrapped.__name__.endswith("shell")
        _check(scope, args[1:], shell, kwargs.get("env") or os.environ)
    return wrapped(*args, **kwargs)


def inherited_place() -> tuple[Lane, str | None]:
    """The lane and the enclosing tool call that this process was started in."""
    try:
        path, within = json.loads(os.environ.pop(PLACE))
    except (KeyError, ValueError):
        return Lane(), None
    return Lane(path), within

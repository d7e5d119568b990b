"""Tells the user's own code from the libraries that it uses."""

import asyncio
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FrameType

TRAMPOLINE_MARK = "_reflight_dispatch"
FORWARDER_FILE = "<tool>"
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_TYPED_IN = ("<string>", "<stdin>", "<ipython-input", "<python-input", "<console>")

# These start the user's code without being it.
RUNNERS = frozenset(
    {"IPython", "ipykernel", "ipykernel_launcher", "streamlit", "reflight_otel"}
    | {"_pytest", "coverage", "debugpy", "pip", "pytest"}
    | {"django", "fastapi", "fastapi_cli", "flask", "gunicorn", "hypercorn", "uvicorn"}
    | {"celery", "dask", "distributed", "langgraph_cli"}
)

_LOOP_CALLBACK = asyncio.Handle._run.__code__

_packages: set[str] = set()
_verdicts: dict[str, bool] = {}
_start = os.getcwd() if os.path.exists(".") else os.sep


def claim_packages(names: Iterable[str]) -> None:
    """Count these packages as the user's own, wherever they are installed."""
    if fresh := set(names) - _packages:
        _packages.update(fresh)
        _verdicts.clear()


def is_user_code(filename: str, module: str | None) -> bool:
    """`module` is the `__name__` in the code's globals."""
    verdict = _verdicts.get(filename)
    if verdict is None:
        if filename.startswith("<"):
            # Libraries generate code under such names too, so it cannot be settled by name.
            return module == "__main__" and filename.startswith(_TYPED_IN) and _is_typed_in()
        verdict = _verdicts[filename] = _judge(os.path.abspath(filename), module or "")
    return verdict


def _is_typed_in() -> bool:
    return not hasattr(sys.modules.get("__main__"), "__file__") or sys.argv[:1] in (["-"], [""])


def is_our_code(code: CodeType) -> bool:
    return (
        code.co_filename.startswith(_OURS)
        or TRAMPOLINE_MARK in code.co_names
        or code.co_filename == FORWARDER_FILE
    )


def is_user_frame(frame: FrameType) -> bool:
    verdict = _verdicts.get(frame.f_code.co_filename)
    if verdict is None:
        return is_user_code(frame.f_code.co_filename, frame.f_globals.get("__name__"))
    return verdict


def _judge(path: str, module: str) -> bool:
    if path.startswith(_OURS):
        return False
    if any(module == name or module.startswith(name + ".") for name in _packages):
        return True
    for marker in _INSTALLED:
        if marker in path:
            package = path.rpartition(marker)[2].split(os.sep)[0].removesuffix(".py")
            return package in _launched_packages()
    if _is_entry_script(path):
        return False
    return not path.startswith(_standard_library())


@cache
def _standard_library() -> tuple[str, ...]:
    return (os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep)


def _is_entry_script(path: str) -> bool:
    return os.path.dirname(path) == sysconfig.get_path("scripts") and not path.endswith(".py")


@cache
def _launched_packages() -> frozenset[str]:
    """The installed package that `python -m`, a console script or a path to a script started."""
    words = sys.orig_argv[1:]
    while words and words[0].startswith("-") and words[0][:2] not in ("-m", "-c"):
        words = words[2:] if words[0] in ("-W", "-X") else words[1:]
    if not words or words[0].startswith("-c"):
        return frozenset()
    if words[0].startswith("-m"):
        names = [words[0][2:] or "".join(words[1:2])]
    elif _is_entry_script(script := os.path.join(_start, words[0])):
        from importlib.metadata import entry_points

        found = entry_points(group="console_scripts", name=os.path.basename(script))
        names = [entry.module for entry in found]
    else:
        names = [script.rpartition(m)[2].split(os.sep)[0] for m in _INSTALLED if m in script]
    return frozenset(name.split(".")[0] for name in names) - RUNNERS


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@cache
def short_path(filename: str) -> str:
    """Relative to where the program started, so that no absolute path reaches a recording."""
    if filename.startswith("<"):
        return filename
    path = os.path.normpath(os.path.join(_start, filename))
    if path.startswith(_start.rstrip(os.sep) + os.sep):
        return os.path.relpath(path, _start)
    return os.path.basename(path)


def path_for_people(path: str | bytes | os.PathLike[str]) -> str:
    absolute = os.path.abspath(os.fsdecode(path))
    return absolute.removeprefix(_start.rstrip(os.sep) + os.sep)


def site_of(frame: FrameType) -> str:
    return f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"


def calling_site() -> str | None:
    """The innermost line of the user's code in this thread or task."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _LOOP_CALLBACK:
        # A discovered tool's trampoline has the tool's file name, but is not its caller.
        if is_user_frame(frame) and TRAMPOLINE_MARK not in frame.f_code.co_names:
            return site_of(frame)
        frame = frame.f_back
    return None

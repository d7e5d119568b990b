"""What a replay tells the warm Python to prepare for the next one."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from reflight_otel.api import exits
from reflight_otel.capture.usercode import callers, is_user_code, is_user_frame

WANTED = "_REFLIGHT_LESSON"
_FILE = "lesson.json"
_NOT_IMPORTED = ("__mp_main__", "sitecustomize")


@dataclass(frozen=True, slots=True)
class Lesson:
    libraries: dict[str, str] = field(default_factory=dict)
    """Each module's file, in the order of import."""
    own: list[str] = field(default_factory=list)
    """The user's modules."""
    variables: dict[str, int] = field(default_factory=dict)
    """Those that the program changed, each with how many of `libraries` it had by then."""
    models: list[str] = field(default_factory=list)
    """The libraries' pydantic models that were built on first use, as `module:name`."""


def read(folder: Path) -> Lesson | None:
    try:
        return Lesson(**json.loads((folder / _FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def take_notes(folder: Path) -> None:
    """If the launcher asks for it, leave a lesson in `folder` at exit."""
    if not os.environ.pop(WANTED, None):
        return
    pid, before = os.getpid(), set(sys.modules)
    changed: dict[str, set[str]] = {}
    built: list[str] = []

    def watched(change: Any) -> Any:
        def note(name: Any, *value: Any) -> Any:
            importing, variable = module_being_run(), os.fsdecode(name)
            if variable not in changed and (importing is None or is_user_frame(importing)):
                changed[variable] = set(sys.modules) - before
            return change(name, *value)

        return note

    def write(_exit: object) -> None:
        if pid == os.getpid():
            with suppress(OSError):
                (folder / _FILE).write_text(json.dumps(asdict(_lesson(before, changed, built))))

    os.putenv, os.unsetenv = watched(os.putenv), watched(os.unsetenv)
    _note_models(built)
    exits.on_exit(write)


def module_being_run() -> FrameType | None:
    return next((frame for frame in callers() if frame.f_code.co_name == "<module>"), None)


def file_of(module: object) -> str | None:
    """Without waking a lazy module."""
    members = object.__getattribute__(module, "__dict__") if is_module(module) else {}
    file = members.get("__file__")
    return file if isinstance(file, str) else None


def is_module(thing: object) -> bool:
    return issubclass(type(thing), ModuleType)


def _lesson(before: set[str], changed: dict[str, set[str]], built: list[str]) -> Lesson:
    lesson = Lesson(models=built)
    for name, module in list(sys.modules.items()):
        if name in before or name in _NOT_IMPORTED or not (file := file_of(module)):
            continue
        if is_user_code(file, name):
            lesson.own.append(name)
        elif _is_importable_as(name, module):
            lesson.libraries[name] = file
    for variable, loaded in changed.items():
        lesson.variables[variable] = len(loaded.intersection(lesson.libraries))
    return lesson


def _is_importable_as(name: str, module: object) -> bool:
    return getattr(object.__getattribute__(module, "__dict__").get("__spec__"), "name", "") == name


def _note_models(built: list[str]) -> None:
    from reflight_otel.instrument.patching import patch

    def note(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
        done = wrapped(*args, **kwargs)
        if done and not args and not kwargs.get("force"):
            built.append(f"{model.__module__}:{model.__qualname__}")
        return done

    patch("pydantic.main", "BaseModel.model_rebuild", note, needed=False)

"""Imports libraries ahead of the program, and refuses if the program could tell."""

import _thread
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module
from typing import Any

from reflight_otel.api.warm.lessons import Lesson, file_of, module_being_run
from reflight_otel.capture.usercode import is_user_code
from reflight_otel.instrument import chance

_NETWORK = frozenset(
    f"socket.{name}" for name in ("connect", "sendto", "getaddrinfo", "gethostbyname")
)
_FOLDER_IS_RESET = ("multiprocessing.process", "reflight_otel.")


class Unfit(BaseException):
    """A forked replay would differ from a fresh one. No library catches this."""


class Preloader:
    def __init__(self) -> None:
        self.read: set[str] = set()
        """The variables that libraries read while they were imported."""
        self.read_folder = False
        self.packages: set[str] = set()
        self._changed: set[str] = set()
        self._loading = False
        sys.addaudithook(self._refuse_network)

    def study(self, lesson: Lesson) -> None:
        before, descriptors = set(sys.modules), _descriptors()
        with self._watching():
            for position, (name, file) in enumerate(lesson.libraries.items()):
                self._changed |= {v for v, at in lesson.variables.items() if at == position}
                self._load(name, file)
            for model in lesson.models:
                _build(model)
        for name in sys.modules.keys() - before:
            path = file_of(sys.modules[name])
            if name in lesson.own or (path and name != "__mp_main__" and is_user_code(path, name)):
                raise Unfit(f"a library imports {name}, which is the project's own code")
            self.packages.add(name.partition(".")[0])
        if _thread._count():
            raise Unfit("a library starts a thread when it is imported")
        if _descriptors() - descriptors:
            raise Unfit("a library opens a file when it is imported, and keeps it open")
        if chance._Seeding.matters:
            raise Unfit("a library seeds `random` when it is imported")

    def _load(self, name: str, file: str) -> None:
        try:
            module = sys.modules.get(name) or import_module(name)
        except Exception as error:
            # The program survived a library that failed half way, and left this part of it.
            if name.partition(".")[0] not in sys.modules:
                raise Unfit(f"{name} cannot be imported before the program: {error!r}") from None
        else:
            if file_of(module) != file:
                raise Unfit(f"the program imports {name} from {file}, which is not on the path")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        variables: Any = type(os.environ)
        get, getcwd = variables.__getitem__, os.getcwd

        def get_variable(mapping: Any, key: Any) -> Any:
            if self._loading and isinstance(key, str | bytes):
                self.read.add(name := os.fsdecode(key))
                if name in self._changed:
                    raise Unfit(f"the program sets {name}, and a library reads it when imported")
            return get(mapping, key)

        def get_folder() -> str:
            if self._loading and (frame := module_being_run()):
                self.read_folder |= not frame.f_globals["__name__"].startswith(_FOLDER_IS_RESET)
            return getcwd()

        variables.__getitem__, os.getcwd, self._loading = get_variable, get_folder, True
        try:
            yield
        finally:
            variables.__getitem__, os.getcwd, self._loading = get, getcwd, False

    def _refuse_network(self, event: str, _arguments: object) -> None:
        """No replay is under way yet to refuse it."""
        if self._loading and event in _NETWORK:
            raise Unfit("a library uses the network when it is imported")


def _build(model: str) -> None:
    module, _, name = model.partition(":")
    with suppress(Exception):
        found: Any = reduce(getattr, name.split("."), sys.modules[module])
        found.model_rebuild(raise_errors=False, _parent_namespace_depth=0)


def _descriptors() -> set[int]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # One was the listing's own.
            os.fstat(descriptor)
            found.add(descriptor)
    return found

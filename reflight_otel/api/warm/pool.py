"""Decides for each replay whether to fork it or to start Python afresh."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

from reflight_otel.api import handover
from reflight_otel.api.child import Finished, Launch, run_launch
from reflight_otel.api.notices import notify
from reflight_otel.api.warm import lessons
from reflight_otel.api.warm.doubts import Doubt
from reflight_otel.api.warm.lessons import Lesson
from reflight_otel.api.warm.python import Lost, WarmPython
from reflight_otel.api.warm.shapes import HASH_SEED, Shape, shape_of
from reflight_otel.capture.settings import parse_switch

_MOST_PYTHONS = 8
_MOST_MISTAKES = 3
_SWITCH = "REFLIGHT_WARM"


@dataclass(slots=True)
class _Program:
    shape: Shape
    lessons: list[Lesson] = field(default_factory=list)
    python: WarmPython | None = None
    taught: int = 0
    settled: set[Hashable] = field(default_factory=set)
    """The doubts that a fresh start has shown to be true."""
    forks: int = 0
    mistakes: int = 0
    given_up: bool = False
    in_use: threading.Lock = field(default_factory=threading.Lock)

    def warmed(self, launch: Launch) -> WarmPython:
        self.python = self.python or WarmPython(self.shape, launch)
        for lesson in self.lessons[self.taught :]:
            self.python.teach(lesson)
        self.taught = len(self.lessons)
        return self.python

    def cool(self) -> None:
        if self.python:
            self.python.close()
        self.python, self.taught = None, 0

    def give_up(self, reason: str) -> None:
        self.cool()
        self.given_up = True
        notify(f"each replay of {self.shape.head[-1]} starts Python afresh, because {reason}")


class Pythons:
    def __init__(self, *, stdout_matters: bool) -> None:
        self.stdout_matters = stdout_matters
        self.pid = os.getpid()
        self._programs: dict[Shape, _Program] = {}
        self._lock = threading.Lock()

    def take(self, shape: Shape) -> _Program | None:
        """Locked. None if it is of no use, or another thread has it."""
        with self._lock:
            program = self._programs[shape] = self._programs.pop(shape, _Program(shape))
            for old in [p for p in self._programs.values() if p.python][:-_MOST_PYTHONS]:
                if not old.in_use.locked():
                    old.cool()
            return program if not program.given_up and program.in_use.acquire(False) else None

    def close(self) -> None:
        for program in self._programs.values():
            program.cool()


class Turn:
    """One replay's use of the warm Pythons: a first try, and perhaps a fresh start to check it."""

    def __init__(self, pythons: Pythons, packages: tuple[str, ...], errors_to: int) -> None:
        self._pythons, self._packages, self._errors_to = pythons, packages, errors_to
        self._program: _Program | None = None
        self._errors: IO[bytes] | None = None
        self._cleanup = ExitStack()
        self._same_seed = False
        self.forked = False

    def __enter__(self) -> "Turn":
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup, suppress(OSError):
            if self.forked and self._errors:
                self._errors.seek(0)
                with open(self._errors_to, "wb", closefd=False) as target:
                    shutil.copyfileobj(self._errors, target)

    def run(self, launch: Launch, should_end: Callable[[], bool]) -> Finished:
        """Raises `Lost` if the fork counts for nothing."""
        shape = shape_of(launch, self._packages)
        program = self._program = self._pythons.take(shape) if shape else None
        if program is None:
            return self.run_afresh(launch, should_end)
        self._cleanup.callback(program.in_use.release)
        launch = replace(launch, environment={**launch.environment, lessons.WANTED: "1"})
        try:
            if program.lessons and (python := program.warmed(launch)).suits(launch):
                finished = self._fork(python, launch, should_end)
                program.forks += 1
            else:
                python, finished = None, self.run_afresh(launch, should_end)
            lesson = lessons.read(Path(launch.environment[handover.REPLAY]))
            if python and lesson:
                python.check(lesson)
        except Lost as reason:
            program.give_up(str(reason))
            raise
        if lesson and (not program.lessons or (python and (lesson.libraries or lesson.models))):
            program.lessons.append(lesson)
        return finished

    def _fork(self, python: WarmPython, launch: Launch, should_end: Callable[[], bool]) -> Finished:
        self._same_seed = launch.environment.get(HASH_SEED) in (None, python.seed)
        self._errors = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.forked = True
        start = partial(python.fork, stderr=self._errors.fileno())
        return run_launch(launch, should_end, start=start)

    def run_afresh(self, launch: Launch, should_end: Callable[[], bool]) -> Finished:
        self.forked = False
        return run_launch(launch, should_end, errors_to=self._errors_to)

    def must_check(self, doubt: Doubt | None) -> bool:
        if not (doubt and self.forked and self._program):
            return False
        return (doubt.place if self._same_seed else doubt) not in self._program.settled

    def settle(self, shown: Doubt | None, *, of_the_fork: Doubt | None = None) -> None:
        """`shown` is what a fresh start showed."""
        if self.forked or not (program := self._program):
            return
        program.settled.update((shown, shown.place) if shown else ())
        program.mistakes += bool(of_the_fork) and of_the_fork != shown
        if not program.given_up and program.mistakes >= max(_MOST_MISTAKES, program.forks / 2):
            program.give_up("its forks go another way (it may depend on the order of a set)")


class _Active:
    pythons: Pythons | None = None


def active() -> Pythons | None:
    pythons = _Active.pythons
    return pythons if pythons and pythons.pid == os.getpid() else None


@contextmanager
def warm_pythons(*, stdout_matters: bool = True) -> Iterator[None]:
    """In this block, `replay_command` imports a program's libraries once, and forks each replay.

    Only a replay with nothing live in it, and whose output is not echoed, is forked.
    """
    if active() or not parse_switch(_SWITCH, os.environ.get(_SWITCH, "").strip() or "1"):
        yield
        return
    pythons = _Active.pythons = Pythons(stdout_matters=stdout_matters)
    try:
        yield
    finally:
        _Active.pythons = None
        pythons.close()

"""One execution of a case, replayed or live, and what its assertions make of it."""

import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from reflight_otel.api.child import Finished
from reflight_otel.api.launch import record_command, replay_command
from reflight_otel.harness.assertions.engine import Checked, evaluate, unexpected_ending
from reflight_otel.harness.assertions.subject import Subject
from reflight_otel.harness.cases import Case
from reflight_otel.harness.launching import (
    home_of,
    options_of,
    program_of,
    settings_of,
    variables_of,
)
from reflight_otel.harness.observed import as_replayed
from reflight_otel.harness.pins import tools_print
from reflight_otel.harness.world import LocalWorld
from reflight_otel.replay.replayer import redactor_for
from reflight_otel.replay.result import Result
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import ReflightError, ReplayRefused
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording


class Played(NamedTuple):
    run: Recording
    """What the agent did this time."""
    divergence: str | None = None
    effects: Sequence[str] = ()
    """What a replay did for real, in words."""


class Driver(Protocol):
    """Runs a case's agent in `folder`. Either method may raise `TimedOut`."""

    def replay(self, case: Case, recording: Recording, folder: Path) -> Played: ...

    def live(self, case: Case, folder: Path, attempt: int) -> Played: ...


class TimedOut(Exception):
    pass


def divergence_of(result: Result) -> str | None:
    """Another exit status is for the assertions to judge: it is how a mended crash looks."""
    stop = result.divergence or result.stopped_early
    return str(stop) if stop and not stop.other_ending else None


@dataclass(frozen=True, slots=True)
class Launcher:
    """Starts the case's command in a process of its own."""

    project: Path
    layout: Layout

    def replay(self, case: Case, recording: Recording, folder: Path) -> Played:
        program, settings = program_of(case, self.project, folder, recording), settings_of(case)
        with _Deadline(case.timeout_s) as deadline:
            replayed = replay_command(
                recording,
                program,
                options_of(case),
                settings=settings,
                echo_to=None,
                should_end=deadline,
            )
        finished = _unless_interrupted(replayed.finished)
        # A pinned stdout is committed, so it must be masked as the recorded one was.
        with suppress(ReplayRefused):
            masked = redactor_for(recording, settings.redact).payload(attr.STDOUT, finished.stdout)
            finished = replace(finished, stdout=masked.data)
        result = replayed.result
        effects = () if case.needs_workspace else result.effects()
        return Played(as_replayed(recording, result, finished), divergence_of(result), effects)

    def live(self, case: Case, folder: Path, attempt: int) -> Played:
        from reflight_otel.api.store import load_recording  # DuckDB is slow to import.

        program = program_of(case, self.project, folder, None)
        environment = {**program.environment, "REFLIGHT_ATTEMPT": str(attempt)}
        with _Deadline(case.timeout_s) as deadline:
            recorded = record_command(
                replace(program, environment=environment),
                settings_of(case),
                self.layout,
                echo_to=None,
                should_end=deadline,
            )
        _unless_interrupted(recorded.finished)
        return Played(load_recording(recorded.run_id, self.layout)[0])


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._at, self._struck = time.monotonic() + seconds, False

    def __call__(self) -> bool:
        self._struck = time.monotonic() > self._at
        return self._struck

    def __enter__(self) -> "_Deadline":
        return self

    def __exit__(self, *_: object) -> None:
        if self._struck:
            raise TimedOut


def _unless_interrupted(finished: Finished) -> Finished:
    """While a command runs, Ctrl-C goes to it alone."""
    if finished.status == -signal.SIGINT:
        raise KeyboardInterrupt
    return finished


@dataclass(frozen=True, slots=True)
class Attempt:
    subject: Subject | None = None
    """None if the agent did not get to its end."""
    problem: str | None = None
    """What is wrong apart from the assertions."""
    missed: tuple[Checked, ...] = ()
    diverged: bool = False
    effects: Sequence[str] = ()

    @property
    def failures(self) -> tuple[str, ...]:
        return (*filter(None, [self.problem]), *map(str, self.missed))

    @property
    def holds_but_for_pins(self) -> bool:
        return self.problem is None and all(checked.assertion.pinned for checked in self.missed)


@dataclass(frozen=True, slots=True)
class Bench:
    """Where and by what a case is run. It keeps nothing from one attempt to the next."""

    project: Path
    layout: Layout
    driver: Driver

    @classmethod
    def at(cls, project: Path, layout: Layout, driver: Driver | None = None) -> "Bench":
        project = project.absolute()
        return cls(project, layout, driver or Launcher(project, layout))

    def attempt(self, case: Case, recording: Recording | None, number: int = 0) -> Attempt:
        """Live, if there is no recording."""
        with self._folder(case) as folder:
            variables = {**variables_of(case, self.project), "REFLIGHT_ATTEMPT": str(number)}
            world = LocalWorld(folder, self.project, case.timeout_s, variables)
            for command in case.setup_commands:
                if (completed := world.run(command)).status != 0:
                    raise ReflightError(f"{case.path}: the setup command `{command}` {completed}")
            try:
                if recording:
                    played = self.driver.replay(case, recording, folder)
                else:
                    played = self.driver.live(case, folder, number)
            except TimedOut:
                return Attempt(problem=f"the agent was stopped after {case.timeout_s:g} s")
            if played.divergence:
                return Attempt(problem=played.divergence, diverged=True)
            printed = recording is None and tools_print(case, self.project)
            subject = Subject(played.run, world, self.project, self.layout, printed)
            missed = tuple(c for c in evaluate(case.assertions, subject) if not c.passed)
            problem = unexpected_ending(case.assertions, subject)
            return Attempt(subject, problem, missed, effects=played.effects)

    @contextmanager
    def _folder(self, case: Case) -> Iterator[Path]:
        if not (home := home_of(case, self.project)).is_dir():
            raise ReflightError(f"{case.path}: its cwd, {home}, is not a folder")
        if not case.needs_workspace:
            yield home
            return
        with tempfile.TemporaryDirectory(prefix="reflight-", ignore_cleanup_errors=True) as name:
            for file in case.setup_files:
                try:
                    (path := Path(name, file.path)).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(file.content.encode())
                except (OSError, ValueError) as error:
                    raise ReflightError(f"{case.path}: cannot write {file.path}: {error}") from None
            yield Path(name)

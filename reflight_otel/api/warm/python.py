"""The launcher's end of one warm Python."""

import os
import re
import select
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import asdict, replace

from reflight_otel.api import handover
from reflight_otel.api.child import Launch
from reflight_otel.api.warm.channel import SERVE, Channel
from reflight_otel.api.warm.lessons import Lesson
from reflight_otel.api.warm.shapes import HASH_SEED, Shape, names_beside

_LONGEST_IMPORT_S = 120
# A library that reads one of these is only listing the whole environment.
_OF_EACH_CASE = re.compile(r"_?REFLIGHT_\w+|PWD|PYTEST_CURRENT_TEST|" + HASH_SEED)


class Lost(Exception):
    """The warm Python cannot be used, for the reason given."""


class WarmPython:
    def __init__(self, shape: Shape, launch: Launch) -> None:
        ours, theirs = socket.socketpair()
        # With no replay to join, a Python that does not take the hint stops instead of running.
        variables = {SERVE: str(theirs.fileno()), handover.REPLAY: os.devnull}
        self._launch = replace(launch, environment={**launch.environment, **variables})
        self._shape, self._channel = shape, Channel(ours)
        self._read: set[str] = set()
        self._packages: set[str] = set()
        self._read_folder = False
        self._known_changes: set[str] = set()
        with theirs:
            # A pipe, so that `sys.stdout` is set up as it is for a launched program.
            self._process = subprocess.Popen(
                launch.command,
                env=self._launch.environment,
                cwd=launch.folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    @property
    def seed(self) -> str | None:
        return self._launch.environment.get(HASH_SEED)

    def teach(self, lesson: Lesson) -> None:
        try:
            self._channel.send({"lesson": asdict(lesson), "packages": self._shape.packages})
            if not self._channel.is_ready(_LONGEST_IMPORT_S):
                raise Lost("its libraries take too long to import")
            answer, _ = self._channel.receive()
        except (EOFError, OSError):
            raise Lost("Python ended while it imported the libraries") from None
        if "unfit" in answer:
            raise Lost(answer["unfit"])
        if (printed := self._process.stdout) and select.select([printed], [], [], 0)[0]:
            raise Lost("a library prints when it is imported")
        self._read = {name for name in answer["read"] if not _OF_EACH_CASE.fullmatch(name)}
        self._packages, self._read_folder = set(answer["packages"]), answer["read_folder"]
        self._known_changes |= set(lesson.variables)

    def suits(self, launch: Launch) -> bool:
        """Whether the libraries would be the same, and read the same, in this launch."""
        return (
            self._read.isdisjoint(self._differences(launch))
            and not (self._read_folder and launch.folder != self._launch.folder)
            and self._packages.isdisjoint(names_beside(self._shape, launch))
        )

    def check(self, lesson: Lesson) -> None:
        """A fork may have taken a path through the program that no earlier replay took."""
        if late := self._read.intersection(lesson.variables) - self._known_changes:
            raise Lost(f"the program sets {min(late)}, and a library reads it when imported")

    def _differences(self, launch: Launch) -> dict[str, str | None]:
        ours, theirs = self._launch.environment, launch.environment
        return {n: theirs.get(n) for n in {*ours, *theirs} if ours.get(n) != theirs.get(n)}

    def fork(self, launch: Launch, stdout: int, stderr: int) -> "Fork":
        head = len(self._shape.head)
        message = {
            "folder": launch.folder,
            "variables": self._differences(launch),
            "arguments": list(launch.command[head:]),
            "in_place_of": len(self._launch.command) - head,
        }
        try:
            self._channel.send(message, [0, stdout, stderr])
            return Fork(self._channel.receive()[0], self._channel)
        except (EOFError, OSError):
            raise Lost("the warm Python has ended") from None

    def close(self) -> None:
        self._channel.close()
        self._process.kill()
        with self._process:
            pass


class Fork:
    """As much of a `Popen` as the launcher uses. The process is the warm Python's child."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid, self._channel = pid, channel
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float) -> int | None:
        if self.returncode is None and self._channel.is_ready(timeout):
            try:
                self.returncode = self._channel.receive()[0]
            except (EOFError, OSError):
                self.kill()
                raise Lost("the warm Python has ended") from None
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

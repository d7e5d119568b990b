"""What an agent left behind, wherever it ran."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Completed:
    status: int | None
    """None if it ran out of time."""
    output: str
    """Its stdout and stderr together."""

    def __str__(self) -> str:
        ending = "timed out" if self.status is None else f"exited with status {self.status}"
        return f"{ending}: {self.output.strip()[-400:]}".removesuffix(": ")


class World(Protocol):
    """A workspace. Paths are relative to it, and commands start in it."""

    def read(self, path: str) -> bytes | None:
        """None if there is no such file. A folder reads as empty."""

    def run(self, command: str) -> Completed:
        """A shell command, in which `{project}` stands for the project folder."""


def search_path() -> str:
    """A PATH on which `python` and installed scripts are those that run the tests."""
    return os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)))


@dataclass(frozen=True, slots=True)
class LocalWorld:
    folder: Path
    project: Path
    timeout_s: float = 600
    environment: Mapping[str, str] = field(default_factory=dict)

    def read(self, path: str) -> bytes | None:
        file = self.folder / path
        try:
            return file.read_bytes() if file.is_file() else b"" if file.exists() else None
        except OSError:
            return None

    def run(self, command: str) -> Completed:
        # A file, unlike a pipe, does not keep us waiting for a server that the command leaves.
        with tempfile.TemporaryFile() as output:
            shell = subprocess.Popen(
                with_project(command, str(self.project)),
                shell=True,
                cwd=self.folder,
                env={**os.environ, "PATH": search_path(), **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                with suppress(subprocess.TimeoutExpired):
                    shell.wait(self.timeout_s)
            finally:
                if (status := shell.poll()) is None:
                    os.killpg(shell.pid, signal.SIGKILL)
                    shell.wait()
            output.seek(0)
            return Completed(status, output.read().decode(errors="replace"))


def with_project(command: str, project: str) -> str:
    """Puts the folder into a shell command, rightly quoted whatever quotes are open there."""
    done, *rest = command.split("{project}")
    for part in rest:
        quote = next((q for q in ("", '"', "'") if _is_balanced(done + q)), "")
        done += quote + shlex.quote(project) + quote + part
    return done


def _is_balanced(command: str) -> bool:
    try:
        shlex.split(command)
    except ValueError:
        return False
    return True

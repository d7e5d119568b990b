"""The private variables by which a run or a replay reaches child processes."""

import json
import os
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Final

from reflight_otel.capture.identity import Identity
from reflight_otel.capture.roster import Roster
from reflight_otel.schemas.layout import Layout

RUN: Final = "_REFLIGHT_RUN"
REPLAY: Final = "_REFLIGHT_REPLAY"
MAIN: Final = "_REFLIGHT_MAIN"
"""The id of the first Python process, which an `exec` keeps."""
ATTEMPT: Final = "_REFLIGHT_ATTEMPT"
"""The program is an attempt of a batch: one run, whose journals the harness takes unfolded."""
OFF: Final = "_REFLIGHT_OFF"
BOOT_FOLDER: Final = str(Path(__file__).with_name("boot"))


@dataclass(frozen=True, slots=True)
class Parent:
    identity: Identity
    roster: Roster
    layout: Layout
    pid: int

    def to_environment(self) -> dict[str, str]:
        folders = str(self.roster.folder), str(self.layout.root)
        return {RUN: json.dumps([astuple(self.identity), *folders, self.pid])}

    @classmethod
    def from_environment(cls) -> "Parent | None":
        try:
            identity, roster, store, pid = json.loads(os.environ[RUN])
            parent = cls(Identity(*identity), Roster(Path(roster)), Layout(Path(store)), pid)
        except (KeyError, ValueError, TypeError):
            return None
        if pid == os.getpid():  # The root's process has replaced itself with this program.
            parent.roster.close()
            return None
        return parent


def is_main_process() -> bool:
    return os.environ.setdefault(MAIN, str(os.getpid())) == str(os.getpid())


def launch_environment(extra: dict[str, str]) -> dict[str, str]:
    """For a new top-level program: nothing of a run that the launcher itself may be in."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("_REFLIGHT_") and name != "REFLIGHT_REPLAY"
    }
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    path = [BOOT_FOLDER, *(folder for folder in folders if folder and folder != BOOT_FOLDER)]
    return {**environment, "PYTHONPATH": os.pathsep.join(path), **extra}

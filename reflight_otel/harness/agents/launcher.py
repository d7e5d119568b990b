"""`python -m reflight_otel.harness.agents.launcher FOLDER`: records one attempt in its sandbox.

The folder holds the request, and gets the store and the report. The launcher keeps the time
itself, so that it is still there to seal a run that it has had to end.
"""

import json
import os
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Final

from reflight_otel.api import handover
from reflight_otel.api.launch import hangs_after_stop, record_command, replay_environment
from reflight_otel.api.process_tree import end_descendants
from reflight_otel.api.programs import Program
from reflight_otel.api.replays import Replay
from reflight_otel.capture.settings import Settings
from reflight_otel.exporters.recording_file import read_recording
from reflight_otel.instrument import telemetry
from reflight_otel.replay.options import Options
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout

REQUEST: Final = "request.json"
SERVED: Final = "served.jsonl"
REPORT: Final = "report.json"
STORE: Final = "store"


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    command: list[str]
    environment: dict[str, str]
    python_path: list[str]
    """Folders to add at its end."""
    attributes: dict[str, Any]
    timeout_s: float
    options: dict[str, Any] | None
    """Those of the replay, if there is a recording to serve."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    timed_out: bool = False
    divergence: str | None = None
    not_started: str | None = None


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds
        self.has_struck = False

    def __call__(self) -> bool:
        if not self.has_struck and time.monotonic() > self._at:
            self.has_struck = True
            end_descendants()
        return self.has_struck


def launch(request: Request, folder: Path) -> Report:
    # Into our own environment, so that the secrets among them are masked in the agent's output.
    os.environ.update(request.environment)
    folders = [os.environ.get("PYTHONPATH"), *request.python_path]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    settings = Settings.from_environment()
    own = {handover.ATTEMPT: "1"}
    if (task := os.environ.get("REFLIGHT_TASK")) is not None:
        own["REFLIGHT_TASK"] = task  # Exactly: a setting loses the space around it.
    program = Program(request.command, os.getcwd(), own)
    if request.options is None:
        return _record(request, program, settings, folder, None)
    given: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in request.options.items()}
    replay = Replay.prepare(read_recording(folder / SERVED), Options(**given), shared=True)
    try:
        os.environ.update({**replay.placeholders(), **telemetry.QUIET})
        program = replace(program, environment={**own, **replay_environment(replay)})
        return _record(request, program, replay.fork_settings(settings), folder, replay)
    finally:
        replay.discard()


def _record(
    request: Request, program: Program, settings: Settings, folder: Path, replay: Replay | None
) -> Report:
    deadline, hangs = _Deadline(request.timeout_s), hangs_after_stop(replay) if replay else bool
    status = record_command(
        program,
        settings,
        Layout(folder / STORE),
        echo_to=None,
        attributes=request.attributes,
        should_end=lambda: deadline() or hangs(),
    ).finished.status
    if replay is None or (deadline.has_struck and not replay.board.stopped):
        return Report(timed_out=deadline.has_struck)
    if not replay.board.entries("joined"):
        return Report(
            not_started=f"{program.command[0]} ended with status {status} without joining the "
            "replay. The command must start a Python that has reflight-otel, and keep PYTHONPATH."
        )
    # How the program ends is for the assertions to judge: it may have been mended since.
    result = replay.conclude()
    stop = result.divergence or result.stopped_early
    return Report(divergence=str(stop) if stop else None)


def main() -> None:
    folder = Path(sys.argv[1])
    try:
        report = launch(Request(**json.loads((folder / REQUEST).read_bytes())), folder)
    except ReflightError as error:
        report = Report(not_started=str(error))
    (folder / REPORT).write_text(json.dumps(asdict(report)))


if __name__ == "__main__":
    main()

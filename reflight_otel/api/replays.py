"""Sets up a replay: in this process, or in a folder that several processes share."""

import json
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from reflight_otel.api import recorders, variables
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.capture.settings import Settings
from reflight_otel.exporters.recording_file import read_recording, write_recording
from reflight_otel.instrument import files, patching
from reflight_otel.replay import edits, preflight
from reflight_otel.replay.board import Board
from reflight_otel.replay.index import Index
from reflight_otel.replay.options import Options, patience
from reflight_otel.replay.replayer import Replayer
from reflight_otel.replay.result import Result, conclude
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import ReplayRefused
from reflight_otel.schemas.span import Recording


@dataclass(frozen=True, slots=True)
class Replay:
    index: Index
    board: Board
    options: Options
    folder: Path | None = None

    @classmethod
    def prepare(cls, recording: Recording, options: Options, *, shared: bool = False) -> "Replay":
        """Raises `ReplayRefused`. A `shared` replay must be discarded afterwards."""
        patience()
        preflight.check(recording, options, before_step=options.at)
        index, folder = Index(recording), None
        edits.check(index, options)
        try:
            if shared:
                folder = Path(tempfile.mkdtemp(prefix="reflight-replay-"))
                write_recording(recording, folder / "recording.jsonl")
                (folder / "options.json").write_text(json.dumps(asdict(options)))
            return cls(index, Board(index, folder and folder / "board"), options, folder)
        except OSError as error:
            shutil.rmtree(folder or "", ignore_errors=True)
            raise ReplayRefused(f"a replay needs a temporary folder to write to: {error}") from None

    @classmethod
    def join(cls, folder: Path) -> "Replay":
        given = json.loads((folder / "options.json").read_bytes())
        given = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
        options = Options(**given)
        index = Index(read_recording(folder / "recording.jsonl"))
        return cls(index, Board(index, folder / "board"), options, folder)

    @property
    def recording(self) -> Recording:
        return self.index.recording

    def settings(self, given: Settings) -> Settings:
        root = self.recording.root
        return given.adopt(root.json(attr.RUN_SETTINGS, {}) if root else {})

    def fork_settings(self, given: Settings) -> Settings:
        """A fork's name gets a suffix, so that the plain name still finds the parent."""
        root = self.recording.root
        name, agent, task = (
            root.text(key) if root else None
            for key in (attr.RUN_NAME, attr.RUN_AGENT, attr.RUN_TASK)
        )
        rules = root.json(attr.RUN_SETTINGS, {}).get("redact") if root else None
        return self.settings(given).override(
            redact=rules.get("builtin") if isinstance(rules, dict) else None,
            name=given.name or f"{(name or 'run').removesuffix('-fork')}-fork",
            agent=given.agent or agent,
            task=given.task or task,
        )

    def prepare_seams(self, given: Settings) -> Settings:
        settings = self.settings(given)
        recorders.prepare(settings)
        if patching.missing:
            raise ReplayRefused(patching.missing[0])
        if not self.options.fork:
            files.watch()
        return settings

    def replayer(self, settings: Settings) -> Replayer:
        return Replayer(self.index, self.board, self.options, settings)

    def placeholders(self) -> dict[str, str]:
        return variables.placeholders(self.recording, models_only=self.options.live_tools)

    def conclude(self, *, crash: str | None = None, exit_status: int | None = None) -> Result:
        crash = crash or next(reversed(self.board.entries("crash")), None)
        return conclude(self.index, self.board, self.options, crash=crash, exit_status=exit_status)

    def discard(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


def in_words(error: BaseException | None) -> str | None:
    if error is None:
        return None
    words = Redactor.from_environment().text(f"{type(error).__name__}: {error}")
    return words.removesuffix(": ").partition("\n")[0][:300]

"""What an agent is given for one attempt, and what comes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reflight_otel.capture.settings import Settings
from reflight_otel.harness.cases import Case
from reflight_otel.harness.sandboxes.base import SandboxOptions
from reflight_otel.harness.shared_folders import SharedFolder
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.span import Recording, Value


@dataclass(frozen=True, slots=True, kw_only=True)
class AttemptSpec:
    """All that one attempt needs, since it may run on a machine that shares no disk with ours."""

    case: Case
    number: int = 0
    batch_id: str = ""
    project: SharedFolder = field(default_factory=lambda: SharedFolder(Path.cwd()))
    model: str | None = None
    """In place of whichever the agent asks for."""
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)
    recording: Recording | None = None
    """What to serve, unless the mode is `live`."""
    settings: Settings = field(default_factory=Settings)
    variables: Mapping[str, str] = field(default_factory=dict)
    """Those of the client's that were asked for by name."""
    price_file: bytes | None = None
    """The user's own prices."""

    def environment(self, project: str) -> dict[str, str]:
        """For the setup commands, the agent and the assertions' commands."""
        given = {"REFLIGHT_TASK": self.settings.task, "REFLIGHT_MODEL": self.model}
        return {
            **self.variables,
            **{name: value.replace("{project}", project) for name, value in self.case.env.items()},
            **{name: value for name, value in given.items() if value is not None},
            "REFLIGHT_ATTEMPT": str(self.number),
        }

    def attributes(self) -> dict[str, Value]:
        return {attr.RUN_BATCH: self.batch_id, attr.RUN_ATTEMPT: self.number}


@dataclass(frozen=True, slots=True, kw_only=True)
class Played:
    recording: Recording
    other_runs: tuple[Recording, ...] = ()
    timed_out: bool = False
    divergence: str | None = None
    problem: str | None = None
    """Why the agent failed, where its run does not show that it did."""
    rate_limits: tuple[Mapping[str, Any], ...] = ()
    stderr: str = ""

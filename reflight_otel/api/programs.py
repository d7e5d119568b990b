"""Which program a replay or a fork runs."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reflight_otel.api.moves import followed
from reflight_otel.providers.calls import request_of
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.errors import ReflightError, ReplayRefused
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording

PYTHON = re.compile(r"(python|pypy)[\d.]*")
CPYTHON = re.compile(r"python[\d.]*")
SHELLS = ("sh", "bash", "dash", "zsh")
_REMEDY = "Give the command after --, or a function with --agent module:function."
_MASK = re.compile("REDACTED_[A-Z]+|▮▮▮redacted")
_LONGEST_VARIABLE = 100_000


@dataclass(frozen=True, slots=True)
class Program:
    command: Sequence[str]
    cwd: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)


def program_for(
    recording: Recording,
    command: Sequence[str],
    agent: str | None,
    *,
    local: bool,
    store: Layout | None = None,
    attempt_here: bool = False,
) -> Program:
    """The recorded command is run only if this store recorded it: a recording is untrusted.

    If `store` has moved with the project, the command moves with it.
    `attempt_here` runs one of a batch's attempts in this folder, since its workspace is gone.
    """
    if command and agent:
        raise ReflightError("give either --agent or a command, not both")
    root = recording.root
    task = root.text(attr.RUN_TASK) if root else None
    own = _of_attempt(recording)
    if agent:
        task = task or _first_prompt(recording)
        return Program(function_command(agent), None, own | _as_variable(task))
    if command:
        return Program(command, None, own | _as_variable(task))
    recorded = root.json(attr.RUN_COMMAND, []) if root else []
    if not (root and recorded):
        raise ReplayRefused(f"run {recording.run_id} has no recorded command. {_REMEDY}")
    if not local:
        raise ReplayRefused(
            f"run {recording.run_id} was not recorded into this store, so its command "
            f"({json.dumps(recorded)}) is not run unasked. {_REMEDY}"
        )
    if _MASK.search(shown := shlex.join(map(str, recorded))):
        raise ReplayRefused(
            f"the recorded command has a masked word, so it cannot be run as it is: {shown}. "
            + _REMEDY
        )
    folder = None if attempt_here and root.text(attr.RUN_BATCH) else root.text(attr.RUN_CWD)
    folder = folder and followed(folder, root, store)
    if folder and not os.path.isdir(folder):
        raise ReplayRefused(f"the run's folder, {folder}, is gone. {_REMEDY}")
    words = [followed(str(word), root, store) for word in recorded]
    return Program(words, folder, own | _as_variable(task))


def function_command(agent: str) -> list[str]:
    if not re.fullmatch(r"[\w./-]+:[\w.]+", agent):
        raise ReflightError(f"{agent!r} does not name a function; write module:function")
    return [sys.executable, "-m", "reflight_otel.api.call_agent", agent]


def _first_prompt(recording: Recording) -> str | None:
    """A server's run has no task of its own. The user's message is the nearest thing to one."""
    first = next((span for span in recording.calls if span.kind == Kind.LLM), None)
    messages = request_of(first).messages if first else ()
    return next((m.text for m in reversed(messages) if m.role == "user" and m.text), None)


def _of_attempt(recording: Recording) -> dict[str, str]:
    """What `reflight run` told the agent."""
    root = recording.root
    if root is None or (number := root.integer(attr.RUN_ATTEMPT)) is None:
        return {}
    model = root.json(attr.RUN_SETTINGS, {}).get("model_override")
    is_named = isinstance(model, str) and model.isprintable()
    return {"REFLIGHT_ATTEMPT": str(number), **({"REFLIGHT_MODEL": model} if is_named else {})}


def _as_variable(task: str | None) -> dict[str, str]:
    if task is None or "\0" in task:
        return {}
    data = task.encode(errors="replace")
    return {"REFLIGHT_TASK": data.decode()} if len(data) < _LONGEST_VARIABLE else {}

"""Whether a replay whose calls all matched also said what the recorded run said."""

import json
import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from reflight_otel.analysis.runs import run_of
from reflight_otel.api.child import MOST_STDOUT
from reflight_otel.api.launch import Replayed
from reflight_otel.api.programs import Program, function_command
from reflight_otel.api.variables import NOWHERE
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import RunStatus
from reflight_otel.schemas.difference import ABSENT, Difference
from reflight_otel.schemas.span import Recording, Span

FINAL_TEXT: Final = "the final text"
STDOUT: Final = "stdout"
_NUMBER: Final = r"\d+(?:[.,]\d+)*(?:e-\d+)?"
# Other numbers count: an amount that changes is what a check is for.
_UNSTEADY: Final = re.compile(
    "|".join(
        (
            rf"(?<![\d.,]){_NUMBER} ?(?:[nuµm]?s|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|\w*/s)\b",
            rf"(?:elapsed|took|latency|duration|time|seconds|_ms|_s\b)\w*\W{{1,4}}{_NUMBER}",
            r"(?:\d{4}-\d\d-\d\d[T ])?\b\d\d?:\d\d:\d\d(?:[.,]\d+)?",
            r"\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b|\b0x[0-9a-f]{6,}",
        )
    ),
    re.IGNORECASE,
)


class Novelty(NamedTuple):
    where: str
    steady: str
    """The new text without its timings, by which two replays are compared."""
    excerpt: str


def novelties(recording: Recording, replayed: Replayed, program: Program) -> list[Novelty]:
    """A served tool prints nothing, so lines that are only missing are not among them."""
    root, result = recording.root, replayed.result
    if root is None or result.recorded_status not in (RunStatus.COMPLETED, RunStatus.ERROR):
        return []
    folders = [name for name in (root.text(attr.RUN_CWD), program.cwd) if name and name != "/"]
    found = []
    if (now := result.final_text) is not None:
        before = _recorded_answer(recording, root, now)
        if before is not None and _steady(before, folders) != (text := _steady(now, folders)):
            found.append(Novelty(FINAL_TEXT, text, str(Difference("", before, now))))
    is_alike = _is_function(root.json(attr.RUN_COMMAND, [])) == _is_function(program.command)
    outputs = None if replayed.same_stdout else replayed.outputs
    if outputs and is_alike and len(outputs.recorded) < MOST_STDOUT:
        found += _new_lines(*outputs, folders)
    return found


def _recorded_answer(recording: Recording, root: Span, now: str) -> str | None:
    """None if the recording cannot show that `now` is another answer."""
    if attr.FINAL_TEXT in root.payloads:
        return root.payloads[attr.FINAL_TEXT].text
    # A script's run, replayed by a function. The model's answer is the script's if it printed it.
    printed = root.data(attr.STDOUT).decode(errors="replace")
    answer = (run_of(recording).final_text or "").strip() if printed else ""
    if not answer or answer not in printed or (now.strip() and now.strip() in printed):
        return None
    quoted = (answer, repr(answer)[1:-1], json.dumps(answer)[1:-1])
    return None if any(form in now for form in quoted) else answer


def _is_function(command: Sequence[object]) -> bool:
    """A script prints what its function does not, so the two outputs cannot be compared."""
    return function_command("module:function")[2] in command


def _new_lines(recorded: bytes, replayed: bytes, folders: Sequence[str]) -> list[Novelty]:
    before, now = (
        {_steady(line, folders): line for line in data.decode(errors="replace").splitlines()}
        for data in (recorded, replayed)
    )
    # Tools print before the answer does, so the last lines that went are those that changed.
    gone = [line for text, line in before.items() if text and text not in now]
    new = [(text, line) for text, line in now.items() if text and text not in before]
    new = [(text, line) for text, line in new if NOWHERE not in line]  # A placeholder of ours.
    olds = [*gone[-len(new) :], *[ABSENT] * len(new)]
    return [
        Novelty(STDOUT, text, str(Difference("", old, line)))
        for (text, line), old in zip(new, olds, strict=False)
    ]


def _steady(text: str, folders: Sequence[str]) -> str:
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder, "<folder>")
    return " ".join(_UNSTEADY.sub("<varies>", text).split())

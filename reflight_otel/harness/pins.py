"""Exact answers, taken from replays: choosing them, and writing them into a case file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final

from reflight_otel.harness.assertions.engine import evaluate
from reflight_otel.harness.assertions.subject import Subject
from reflight_otel.harness.assertions.table import Assertion, read_assertion
from reflight_otel.harness.case_text import assertion_lines, comment
from reflight_otel.harness.case_yaml import Field, parse_yaml, read_text
from reflight_otel.harness.cases import Case, parse_case
from reflight_otel.harness.launching import recording_of
from reflight_otel.harness.portable import names_a_local_path
from reflight_otel.schemas.errors import ReflightError

TRIALS: Final = 2
_LONGEST: Final = 20_000
_MOST_PARTS: Final = 20
_ON_THE_ANSWER: Final = (
    *("final_text_equals", "final_text_contains"),
    *("stdout_equals", "stdout_contains"),
)
PASSED_HEADER: Final = comment(
    "The run passed, so its answer is pinned. After a change that you meant, "
    "`reflight test --refresh` records it again and takes the pinned values anew."
)
FAILED_HEADER: Final = comment(
    "The run failed, so this test is red until the bug is fixed. A fix that changes a request "
    "makes the replay diverge: `reflight test --refresh` then runs the agent live, and keeps "
    "the new recording if every assertion holds."
)
_FIXED_HEADER: Final = comment(
    "The run failed, and the answer after the fix is pinned. After a change that you meant, "
    "`reflight test --refresh` records it again and takes the pinned values anew."
)


def choose_pins(
    runs: Sequence[Subject], folders: Sequence[str], *, stdout: bool = True
) -> tuple[list[Assertion], list[str]]:
    """What all the runs agree on, and notes on the rest. The first run's text is the one used.

    With the recorded run among them, a reading of the time that two quick replays share is still
    left out. So is any text that names one of the `folders`, which other machines lack.
    """
    pins, notes = [], []
    if texts := [run.run.final_text or "" for run in runs if runs[0].run.final_text]:
        pins += (found := _pins("final_text", texts, folders))
        notes += _note("the final text", found)
    outputs = [run.stdout for run in runs if run.stdout is not None]
    if stdout and outputs:
        # A served tool prints nothing, so the recorded stdout may have lines that replays lack.
        pins += (found := _pins("stdout", outputs, folders))
        notes += _note("stdout", found)
    return pins, notes


def _pins(kind: str, texts: Sequence[str], folders: Sequence[str]) -> list[Assertion]:
    lines = texts[0].splitlines(keepends=True)
    steady = {n for n, line in enumerate(lines) if not names_a_local_path(line, folders)}
    for other in texts[1:]:
        theirs = set(other.splitlines(keepends=True))
        steady -= {n for n, line in enumerate(lines) if line not in theirs}
    replays_agree = len(set(texts[:TRIALS])) == 1
    if replays_agree and len(steady) == len(lines) and len(texts[0]) <= _LONGEST:
        return [Assertion(type=f"{kind}_equals", arguments={"value": texts[0]}, pinned=True)]
    parts = [""]
    for n, line in enumerate(lines):
        parts[-1:] = [parts[-1] + line] if n in steady else [parts[-1], ""]
    chosen = (part[-_LONGEST // 10 :] for part in parts if part.strip())
    values = [part for part in dict.fromkeys(chosen) if all(part in t for t in texts[:TRIALS])]
    return [
        Assertion(type=f"{kind}_contains", arguments={"value": value}, pinned=True)
        for value in values[-_MOST_PARTS:]
    ]


def _note(what: str, pins: Sequence[Assertion]) -> list[str]:
    if pins and pins[0].type.endswith("_equals"):
        return []
    outcome = "only its steady lines are pinned" if pins else "it is not pinned"
    return [f"{what} varies between runs, is very long or names a local folder, so {outcome}"]


def tools_print(case: Case, project: Path) -> bool:
    """Pins come from replays, so they miss the recording itself if its tools printed."""
    if not (pins := [assertion for assertion in case.assertions if assertion.pins_stdout]):
        return False
    try:
        recording = recording_of(case, project)
    except ReflightError:
        return False
    checks = evaluate(pins, Subject(recording)) if recording else ()
    return any(checked.state == "fail" for checked in checks)


def awaits_pins(case: Case) -> bool:
    """It was promoted from a failed run, and nothing in it says yet what the answer is."""
    if case.recording is None or any(a.type in _ON_THE_ANSWER for a in case.assertions):
        return False
    return case.path.is_file() and FAILED_HEADER in read_text(case.path).replace("\r\n", "\n")


def repinned(text: str, case: Case, pins: Sequence[Assertion]) -> str:
    """The case file with these pins in place of its own. Every other line stays as it is."""
    pairs = parse_yaml(text, case.path).pairs()
    items = [item for _, given in pairs if given.name == "assertions" for item in given.items()]
    spans = [_lines_of(item, text) for item in items if read_assertion(item).pinned]
    is_first = not spans
    spans = spans or [_lines_of(item, text) for item in items[-1:]]
    for start, end in reversed(spans):
        line = text[start:end]
        indent = line[: len(line) - len(line.lstrip(" "))]
        new = assertion_lines(pins, indent) if start == spans[0][0] else ""
        kept = line.removesuffix("\n") + "\n" if is_first else ""
        text = text[:start] + kept + new + text[end:]
    for ending in ("\n", "\r\n"):
        before, after = (header.replace("\n", ending) for header in (FAILED_HEADER, _FIXED_HEADER))
        text = text.replace(before, after)
    wanted = [a for a in case.assertions if not a.pinned] + list(pins)
    try:
        found = sorted(parse_case(text, case.path).assertions, key=lambda a: a.pinned)
    except ReflightError:
        found = []
    if [replace(a, place="") for a in found] != [replace(a, place="") for a in wanted]:
        raise ReflightError(
            f"{case.path}: its pinned assertions cannot be rewritten. "
            "Start each on a line of its own, with `- type:`."
        )
    return text


def _lines_of(item: Field, text: str) -> tuple[int, int]:
    """A block mapping's own end is the start of whatever follows, comments included."""
    last = max(value.node.end_mark.index for _, value in item.pairs())
    last = item.node.end_mark.index if getattr(item.node, "flow_style", False) else last
    end = text.find("\n", last - 1) + 1 or len(text)
    return text.rfind("\n", 0, item.node.start_mark.index) + 1, end

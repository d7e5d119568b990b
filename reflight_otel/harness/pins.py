"""Exact answers, taken from replays: choosing them, and writing them into a case file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from reflight_otel.harness.assertions.subject import Subject
from reflight_otel.harness.assertions.table import Assertion, read_assertion
from reflight_otel.harness.case_text import assertion_lines
from reflight_otel.harness.case_yaml import Field, parse_yaml
from reflight_otel.harness.cases import Case, parse_case
from reflight_otel.harness.portable import names_a_local_path
from reflight_otel.schemas.errors import ReflightError

TRIALS: Final = 2
_LONGEST: Final = 20_000
_MOST_PARTS: Final = 20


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


def repinned(text: str, case: Case, pins: Sequence[Assertion]) -> str:
    """The case file with these pins in place of its own. Every other line stays as it is."""
    pairs = parse_yaml(text, case.path).pairs()
    items = [item for _, given in pairs if given.name == "assertions" for item in given.items()]
    spans = [_lines_of(item, text) for item in items if read_assertion(item).pinned]
    for start, end in reversed(spans):
        line = text[start:end]
        indent = line[: len(line) - len(line.lstrip(" "))]
        new = assertion_lines(pins, indent) if start == spans[0][0] else ""
        text = text[:start] + new + text[end:]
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

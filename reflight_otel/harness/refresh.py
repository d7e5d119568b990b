"""Replaces a case's recording and pinned values, after a change that the user meant."""

from collections.abc import Sequence

from reflight_otel.exporters.files import write_file
from reflight_otel.exporters.recording_file import write_recording
from reflight_otel.harness.assertions.subject import Subject
from reflight_otel.harness.assertions.table import Assertion
from reflight_otel.harness.bench import Bench
from reflight_otel.harness.case_yaml import read_text
from reflight_otel.harness.cases import Case
from reflight_otel.harness.pins import TRIALS, awaits_pins, choose_pins, repinned
from reflight_otel.harness.portable import local_folders, portable_command, portable_recording
from reflight_otel.schemas.difference import Difference
from reflight_otel.schemas.span import Recording


def refresh(
    case: Case, recording: Recording, bench: Bench, *, is_new: bool
) -> tuple[Sequence[str], Sequence[str]]:
    """Failures and notes. Nothing is written unless a replay of `recording` then passes."""
    copy, notes = recording, list[str]()
    if is_new:
        command = portable_command(case.command, bench.project)
        copy, notes = portable_recording(recording, bench.project, command)
    old = [assertion for assertion in case.assertions if assertion.pinned]
    takes_pins = bool(old) or awaits_pins(case)
    runs: list[Subject] = []
    for _ in range(TRIALS if takes_pins else 1):
        trial = bench.attempt(case, copy)
        if trial.subject is None or not trial.holds_but_for_pins:
            return [f"not refreshed, as its replay fails: {why}" for why in trial.failures], ()
        runs.append(trial.subject)
    folders = local_folders(recording, bench.project)
    pins, remarks = choose_pins([*runs, *[Subject(recording)] * is_new], folders)
    text = repinned(read_text(case.path), case, pins) if old or (takes_pins and pins) else None
    if is_new and case.recording:
        write_recording(copy, case.recording)
        notes.append(f"wrote {case.recording.name}")
    if text is not None and (changes := _changes(old, pins)):
        write_file(case.path, [text.encode()])
        notes += [*changes, *remarks]
    elif takes_pins and not old:
        notes += remarks
    return (), notes


def _changes(old: Sequence[Assertion], new: Sequence[Assertion]) -> list[str]:
    """The user has just blessed these, so they are shown."""

    def pinned(pins: Sequence[Assertion], kind: str) -> str:
        return "…".join(str(pin.arguments.get("value")) for pin in pins if pin.type == kind)

    kinds = dict.fromkeys(pin.type for pin in (*old, *new))
    found = (Difference(kind, pinned(old, kind), pinned(new, kind)) for kind in kinds)
    return [f"pinned {change}" for change in found if change.before != change.after]

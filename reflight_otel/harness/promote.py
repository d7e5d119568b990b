"""Turns a run into a regression test: a case file, and its recording beside it."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

from reflight_otel.api.programs import function_command, program_for
from reflight_otel.api.reachable import NO_CALLS
from reflight_otel.exporters.files import write_file
from reflight_otel.exporters.recording_file import write_recording
from reflight_otel.harness.assertions.subject import Subject
from reflight_otel.harness.assertions.table import Assertion
from reflight_otel.harness.bench import Bench
from reflight_otel.harness.carried import carried_settings
from reflight_otel.harness.case_text import assertion_lines, comment, yaml_lines
from reflight_otel.harness.case_yaml import read_text
from reflight_otel.harness.cases import RECORDING_SUFFIX, Case, parse_case
from reflight_otel.harness.launching import options_of
from reflight_otel.harness.pins import FAILED_HEADER, PASSED_HEADER, TRIALS, choose_pins
from reflight_otel.harness.portable import local_folders, portable_command, portable_recording
from reflight_otel.replay import preflight
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import ReflightError, ReplayRefused
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.run import RULE_SOURCE, Finding
from reflight_otel.schemas.span import Recording

_STAMP: Final = re.compile(r"# Promoted from run (\S+)\. Checksum (\w+),.*\n")
UNCAUGHT: Final = "nothing in the case catches"
_OF_AN_ATTEMPT: Final = (
    "the run was an attempt at another case, whose setup_files, setup_commands, env and "
    "assertions are not carried over: copy those that it needs. Assertions on files also need "
    "`mode: live-tools`"
)
_ROOT_MARKS: Final = ("pytest.ini", "pyproject.toml", "setup.py")
_MORE: Final = """\
  # Say what should happen, for example:
  # - {type: tool_called, name: book_meeting, arguments: {date: 2026-07-15}}
  # - {type: final_text_contains, value: Wednesday}
"""


@dataclass(frozen=True, slots=True)
class Promoted:
    case: Path
    recording: Path
    failed: bool
    """The run failed, so the test starts red."""
    notes: tuple[str, ...]


def promote(
    recording: Recording,
    tests_dir: str | os.PathLike[str],
    *,
    command: Sequence[str] | None = None,
    local: bool = False,
    trials: bool = False,
    findings: Iterable[Finding] = (),
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
    project: Path | None = None,
) -> Promoted:
    """Runs nothing unless `trials` is set.

    The recorded command is used only for a `local` run. `findings` are the store's, which include
    those of checks and judges. `settings` are more keys for the case, such as `match`.
    """
    project, source = (project or Path()).absolute(), Subject(recording)
    path = _free_path(Path(tests_dir), name, source.run.name, recording.run_id)
    program, notes = _program(recording, command, local, project)
    keys = {"name": path.stem, "task": source.run.task, **program}
    keys |= {"recording": path.stem + RECORDING_SUFFIX}
    keys |= carried_settings(recording, project, settings or {})
    head = yaml_lines({key: value for key, value in keys.items() if value})
    case = parse_case(head, path)
    preflight.check(recording, options_of(case))
    copy, remarks = portable_recording(recording, project, case.command)
    judged = [f for f in findings if f.severity == "fail" and f.source != RULE_SOURCE]
    bugs = [*(f for f in source.run.findings if f.severity == "fail"), *judged]
    failed = bool(bugs) or source.run.status != "completed"
    if failed:
        added, more = _bans(source, judged)
    else:
        bench = Bench.at(project, Layout.find()) if trials and program else None
        added, more = _pins(case, source, copy, bench, project, same_program=not command)
    to_do = [*more] if failed else []
    if not recording.calls:
        notes.append(NO_CALLS)
    if _is_attempt(recording):
        notes.append(_OF_AN_ATTEMPT)
        to_do.append(_OF_AN_ATTEMPT)
    header = FAILED_HEADER if failed else PASSED_HEADER
    if failed and len(more) == len(bugs) and source.run.status == "completed":
        header = comment("The run failed, but this test passes until it has an assertion on that.")
    always = [Assertion(type="status", arguments={"equals": "completed"})]
    body = "".join(
        (
            header,
            *(comment(f"Found: {bug.fingerprint}") for bug in bugs),
            *(comment(f"To do: {note}.") for note in to_do),
            head,
            "assertions:\n",
            assertion_lines([*always, Assertion(type="no_findings"), *added]),
            _MORE,
        )
    )
    assert case.recording
    write_recording(copy, case.recording)
    stamp = f"Checksum {_checksum(body)}, by which promote tells that this file was edited."
    write_file(path, [f"# Promoted from run {_short(recording.run_id)}. {stamp}\n{body}".encode()])
    beside = path.with_name(case.recording.name)
    return Promoted(path, beside, failed, (*notes, *remarks, *more))


def _short(run_id: str) -> str:
    return re.sub(r"\W", "", run_id)[:8] or "0"


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:8]


def _free_path(folder: Path, chosen: str | None, run_name: str | None, run_id: str) -> Path:
    """Runs often share a name, and promoting one must not replace the test of another."""
    name = re.sub(r"[^\w.-]+", "-", chosen or run_name or "").strip(".-")[:60] or "run"
    for stem in (name,) if chosen else (name, f"{name}-{_short(run_id)}"):
        path = folder / f"{stem}.yaml"
        if not os.path.lexists(path):
            if not os.path.lexists(folder / f"{stem}{RECORDING_SUFFIX}"):
                return path
            continue
        stamp = _STAMP.search(text := read_text(path))
        if chosen or not stamp or stamp[1] == _short(run_id):
            if stamp and stamp.start() == 0 and _checksum(text[stamp.end() :]) == stamp[2]:
                return path
            raise ReflightError(
                f"{path} has been edited, so it is left as it is. Give the new case another "
                "name with --name, or record that one again with `reflight test --refresh`."
            )
    raise ReflightError(
        f"{folder / name}{RECORDING_SUFFIX} is in the way. Remove it, or give another --name."
    )


def _is_attempt(recording: Recording) -> bool:
    return recording.root is not None and attr.RUN_ATTEMPT in recording.root.attributes


def _without_workspace(recording: Recording) -> Recording:
    """An attempt's folder is thrown away, but its command names the project's own script."""
    if not (_is_attempt(recording) and (root := recording.root)):
        return recording
    moved = replace(root, attributes={**root.attributes, attr.RUN_CWD: ""})
    return Recording(recording.run_id, tuple(moved if s is root else s for s in recording.spans))


def _program(
    recording: Recording, command: Sequence[str] | None, local: bool, project: Path
) -> tuple[dict[str, Any], list[str]]:
    recording = _without_workspace(recording)
    try:
        program = program_for(recording, command or (), None, local=local, store=Layout.find())
    except ReplayRefused as refusal:
        reason = str(refusal).rpartition(". Give")[0]
        return {}, [f"the case needs a `command` or an `agent` before it can run: {reason}"]
    words = portable_command(program.command, project)
    folder = os.path.relpath(program.cwd or project, project)
    keys: dict[str, Any] = {"command": words}
    if words[1:-1] == tuple(function_command("a:b")[1:-1]):
        given = program_for(recording, (), words[-1], local=local, store=Layout.find()).environment
        keys = {"task": given.get("REFLIGHT_TASK"), "agent": words[-1]}
    notes = []
    if any(part.startswith("..") for word in (folder, *words) for part in word.split("}/")):
        notes.append(f"`{shlex.join(words)}` reaches outside the project; promote from its root")
    if (top := _pytest_root(project)) != project:
        notes.append(f"pytest runs cases from {top}, where this one fails; promote from there")
    return keys | ({"cwd": folder} if folder != "." else {}), notes


def _pytest_root(folder: Path) -> Path:
    holders = (f for f in (folder, *folder.parents) if any((f / n).is_file() for n in _ROOT_MARKS))
    return next(holders, folder)


def _bans(source: Subject, judged: Sequence[Finding]) -> tuple[list[Assertion], list[str]]:
    """The rules find their own bugs again. Of any other, ban the wrong call or else the answer."""
    bans, notes, calls = [], [], {call.step: call for call in source.tool_calls}
    for finding in judged:
        if finding.step is not None and (call := calls.get(finding.step)):
            given = {"arguments": call.arguments} if isinstance(call.arguments, dict) else {}
            kind, arguments = "tool_not_called", {"name": call.name, **given}
        elif source.run.final_text and _is_about_the_answer(finding):
            kind, arguments = "final_text_not_equals", {"value": source.run.final_text}
        else:
            notes.append(f"{UNCAUGHT} {finding.fingerprint} yet: add an assertion")
            continue
        bans.append(Assertion(type=kind, arguments=arguments, label=finding.label))
    return bans, notes


def _is_about_the_answer(finding: Finding) -> bool:
    """An assertion's message opens with its subject. A judge or a person does judge the answer."""
    if not finding.source.startswith(("run:", "check:")):
        return True
    return any(part.startswith("the final text") for part in finding.detail.split("; "))


def _pins(
    case: Case,
    source: Subject,
    copy: Recording,
    bench: Bench | None,
    project: Path,
    *,
    same_program: bool,
) -> tuple[list[Assertion], list[str]]:
    folders, runs = local_folders(source.recording, project), []
    why = "no trial replay was made; `reflight promote` makes them"
    for _ in range(TRIALS if bench else 0):
        assert bench
        trial = bench.attempt(replace(case, assertions=()), copy)
        if trial.subject is None or trial.problem:
            why = f"the test is red already: {trial.problem}"
            break
        runs.append(trial.subject)
    if len(runs) < TRIALS:
        pins, notes = choose_pins([source], folders, stdout=False)
        return pins, [*notes, f"stdout is not pinned, as {why}"]
    root = source.recording.root
    recorded = portable_command(root.json(attr.RUN_COMMAND, []) if root else [], project)
    return choose_pins([*runs, *[source] * (same_program or recorded == case.command)], folders)

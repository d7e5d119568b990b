"""A command or a Python function, run under the recorder."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Final

from reflight_otel.api import handover
from reflight_otel.exporters.line_reader import load, parse_line
from reflight_otel.exporters.recording_file import recording_lines, spans_in
from reflight_otel.harness.agents import launcher
from reflight_otel.harness.agents.base import AttemptSpec, Played
from reflight_otel.harness.launching import command_of, home_of, options_of
from reflight_otel.harness.sandboxes.base import RUN_MODULE, Sandbox, SandboxError
from reflight_otel.importers.assemble import assemble
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.errors import FormatError
from reflight_otel.schemas.json_files import Entry
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording

_LAUNCHER_S: Final = 60
"""For its own start and end, beyond the agent's time."""
_SEGMENT: Final = re.compile(r"([\w-]+)\.(\d{1,9})\.jsonl", re.ASCII)
_TOO_MANY_REQUESTS: Final = 429


def play(spec: AttemptSpec, sandbox: Sandbox) -> Played:
    folder = sandbox.scratch
    environment = {**sandbox.recorder_environment(), handover.OFF: "1"}
    sandbox.write(
        f"{folder}/{launcher.REQUEST}", json.dumps(asdict(_request(spec, sandbox))).encode()
    )
    if spec.recording:
        sandbox.write(f"{folder}/{launcher.SERVED}", b"".join(recording_lines(spec.recording)))
    command = [sandbox.python, *RUN_MODULE, launcher.__name__, folder]
    done = sandbox.execute(command, spec.case.timeout_s + _LAUNCHER_S, environment)
    report = _report(sandbox)
    if report.not_started:
        raise SandboxError(report.not_started)
    if timed_out := report.timed_out or done.status is None:
        sandbox.halt()
    runs = _runs(sandbox)
    own = next((r for r in runs if r.root and attr.RUN_ATTEMPT in r.root.attributes), None)
    if own is None:
        raise SandboxError(f"the attempt left no recording: the recorder {done}")
    throttled = (
        {"status": "rejected", "step": step}
        for step, span in enumerate(own.calls)
        if span.kind == Kind.LLM
        and span.integer(attr.HTTP_STATUS) == _TOO_MANY_REQUESTS
        and not span.integer(attr.SERVED)
    )
    return Played(
        recording=own,
        other_runs=tuple(run for run in runs if run is not own),
        timed_out=timed_out,
        divergence=report.divergence,
        rate_limits=tuple(throttled),
        stderr=done.output,
    )


def _request(spec: AttemptSpec, sandbox: Sandbox) -> launcher.Request:
    case, project = spec.case, sandbox.local_project

    def is_set_up(name: str) -> bool:
        """Not the project's copy of a script: the original has what git ignores beside it."""
        return case.needs_workspace and sandbox.read(name) is not None

    words = command_of(case, project, is_set_up, sandbox.python)
    settings = spec.settings.override(model_override=spec.model)
    environment = {**settings.to_environment(), **spec.environment(sandbox.project)}
    own_path = environment.pop("PYTHONPATH", "")
    if spec.price_file is not None:
        environment["REFLIGHT_PRICES"] = f"{sandbox.scratch}/prices.json"
        sandbox.write(environment["REFLIGHT_PRICES"], spec.price_file)
    options = replace(options_of(case), retake=True)
    return launcher.Request(
        command=[word.replace(str(project), sandbox.project) for word in words],
        environment=environment,
        python_path=[own_path, str(home_of(case, Path(sandbox.project)))],
        attributes=spec.attributes(),
        timeout_s=case.timeout_s,
        options=asdict(options) if spec.recording else None,
    )


def _report(sandbox: Sandbox) -> launcher.Report:
    """There is none if the launcher was killed. Like the journals, the agent could write it."""
    try:
        said = launcher.Report(
            **json.loads(sandbox.read(f"{sandbox.scratch}/{launcher.REPORT}") or "")
        )
    except (ValueError, TypeError):
        return launcher.Report()
    return launcher.Report(
        timed_out=bool(said.timed_out),
        divergence=str(said.divergence or "") or None,
        not_started=str(said.not_started or "") or None,
    )


def _runs(sandbox: Sandbox) -> tuple[Recording, ...]:
    try:
        return assemble(spans_in(_journal_lines(sandbox), "the attempt's journal")).runs
    except FormatError as error:
        raise SandboxError(str(error)) from None


def _journal_lines(sandbox: Sandbox) -> Iterator[Entry]:
    folder, listing = Layout(Path(sandbox.scratch, launcher.STORE)).journals, bytearray()
    sandbox.execute(["ls", "-1", str(folder)], _LAUNCHER_S, on_stdout=listing.extend)
    segments = filter(None, map(_SEGMENT.fullmatch, listing.decode(errors="replace").split()))
    for segment in sorted(segments, key=lambda name: (name[1], int(name[2]))):
        for line in (sandbox.read(f"{folder}/{segment[0]}") or b"").split(b"\n"):
            with suppress(FormatError):  # A process that was killed leaves half a line.
                parse_line(value := load(line))
                yield Entry(segment[0], value)

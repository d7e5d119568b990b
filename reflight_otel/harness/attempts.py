"""One attempt at a case: a fresh workspace, a recorded run, and a verdict."""

import re
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from reflight_otel.analysis.runs import run_of
from reflight_otel.capture.redaction.environment import is_secret_name, remember
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.harness import project_files
from reflight_otel.harness.agents import claude_code, command
from reflight_otel.harness.agents.base import AttemptSpec, Played
from reflight_otel.harness.assertions.engine import Checked, evaluate, unexpected_ending
from reflight_otel.harness.assertions.subject import Subject
from reflight_otel.harness.cases import CLAUDE_CODE
from reflight_otel.harness.pins import tools_print
from reflight_otel.harness.sandboxes.base import Sandbox, SandboxError
from reflight_otel.harness.sandboxes.table import SANDBOXES
from reflight_otel.providers.prices import load_prices
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.run import Run
from reflight_otel.schemas.span import Recording

__all__ = ["Attempt", "AttemptSpec", "Outcome", "run_attempt"]


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    """A failure like any other."""
    SANDBOX_ERROR = "sandbox_error"
    """Neither a pass nor a failure."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    number: int
    outcome: Outcome
    recording: Recording | None = None
    """What happened in this attempt, served calls included. None if the agent never started."""
    run: Run | None = None
    checks: tuple[Checked, ...] = ()
    """One for each of the case's assertions, also after a timeout."""
    problem: str | None = None
    """What went wrong apart from the assertions: the sandbox, the time, a divergence or a crash."""
    diverged: bool = False
    rate_limits: tuple[Mapping[str, Any], ...] = ()
    """Each has a `status`. Claude Code's as it gave them; `rejected` for each HTTP 429."""
    cost_usd: float | None = 0.0
    """What was really spent. None if any of it is unknown."""
    known_cost_usd: float = 0.0
    other_runs: tuple[Recording, ...] = ()
    """Those that the agent drew apart, such as a server's requests. They are not judged."""
    notices: tuple[str, ...] = ()
    """What the recorder said on the agent's stderr, such as that it could not start."""
    broken_case: str | None = None
    """An assertion could not be applied, which ends the batch."""

    @property
    def passed(self) -> bool:
        return self.outcome == Outcome.PASSED

    @property
    def stopped_as(self) -> str | None:
        """The label of an attempt that we ended, and not the agent."""
        if self.outcome == Outcome.TIMED_OUT:
            return "timeout"
        return "diverged" if self.diverged else None

    @property
    def run_id(self) -> str | None:
        return self.recording.run_id if self.recording else None

    @property
    def duration_ms(self) -> float | None:
        """The agent's, without the setup and the assertions."""
        return self.run.duration_ms if self.run else None

    @property
    def throttled(self) -> bool:
        return any(not str(event.get("status")).startswith("allowed") for event in self.rate_limits)


def run_attempt(spec: AttemptSpec) -> Attempt:
    """Shares nothing with other attempts, and writes nothing to the user's store."""
    spec = _settled(spec)
    remember(value for name, value in spec.environment("").items() if is_secret_name(name))
    kind, mask = SANDBOXES[spec.sandbox.name], Redactor(spec.settings.redact).text
    with closing(kind(spec.sandbox, spec.case, spec.project.here())) as sandbox:
        try:
            sandbox.start()
            _set_up(spec, sandbox)
            played = (claude_code if spec.case.agent == CLAUDE_CODE else command).play(
                spec, sandbox
            )
        except SandboxError as error:
            return Attempt(
                number=spec.number, outcome=Outcome.SANDBOX_ERROR, problem=mask(str(error))
            )
        with tempfile.TemporaryDirectory(prefix="reflight-") as folder:
            if spec.price_file is not None:
                Path(folder, "prices.json").write_bytes(spec.price_file)
            attempt = _judged(spec, sandbox, played, Layout(Path(folder)))
    checks = tuple(replace(check, message=mask(check.message)) for check in attempt.checks)
    notices = tuple(map(mask, re.findall(r"^reflight: (.+)", played.stderr, re.MULTILINE)))
    problem = attempt.problem and mask(attempt.problem)
    return replace(attempt, checks=checks, problem=problem, notices=notices)


def _settled(spec: AttemptSpec) -> AttemptSpec:
    """With the case file where it is on this machine, since its script may lie beside it."""
    case, project = spec.case, spec.project
    if case.path.is_relative_to(project.path):
        case = replace(case, path=project.here() / case.path.relative_to(project.path))
    return replace(spec, case=case, settings=spec.settings.override(name=case.name, task=case.task))


def _set_up(spec: AttemptSpec, sandbox: Sandbox) -> None:
    variables = spec.environment(sandbox.project)
    sandbox.environment |= {k: v for k, v in variables.items() if k != "PYTHONPATH"}
    if not spec.case.needs_workspace:
        project_files.fill(sandbox)
    for file in spec.case.setup_files:
        sandbox.write(file.path, file.content.encode())
    for line in spec.case.setup_commands:
        if (done := sandbox.run(line)).status != 0:
            raise SandboxError(f"the setup command `{line}` {done}")


def _judged(spec: AttemptSpec, sandbox: Sandbox, played: Played, layout: Layout) -> Attempt:
    """`layout` gives only the prices."""
    recordings = (played.recording, *played.other_runs)
    runs = [run_of(recording, load_prices(layout)) for recording in recordings]
    known = sum(run.known_cost_usd or 0.0 for run in runs)
    attempt = Attempt(
        number=spec.number,
        outcome=Outcome.SANDBOX_ERROR,
        recording=played.recording,
        run=runs[0],
        diverged=played.divergence is not None,
        rate_limits=played.rate_limits,
        cost_usd=None if any(map(_has_unknown_cost, runs)) else known,
        known_cost_usd=known,
        other_runs=played.other_runs,
    )
    assertions = spec.case.assertions
    project = sandbox.local_project
    printed = spec.recording is None and tools_print(spec.case, project)
    subject = Subject(
        _as_if_paid(played.recording), sandbox, project, layout, tools_printed=printed
    )
    try:
        checks = evaluate(assertions, subject)
    except ReflightError as error:
        is_sandbox = isinstance(error.__cause__, SandboxError)
        return replace(attempt, problem=str(error), broken_case=None if is_sandbox else str(error))
    problem = played.divergence or played.problem or unexpected_ending(assertions, subject)
    if played.timed_out:
        problem = f"the agent timed out after {spec.case.timeout_s:g} s"
    elif problem and not (played.divergence or subject.run.error) and played.stderr.strip():
        problem += ": " + played.stderr.strip().rpartition("\n")[2][-400:]
    if problem and (remedy := project_files.remedy_for_missing(played.stderr + problem, sandbox)):
        problem = f"{problem.rstrip('.')}. {remedy}"
    failed = problem is not None or not all(check.passed for check in checks)
    outcome = (
        Outcome.TIMED_OUT if played.timed_out else Outcome.FAILED if failed else Outcome.PASSED
    )
    return replace(attempt, outcome=outcome, checks=checks, problem=problem)


def _has_unknown_cost(run: Run) -> bool:
    answered = (s for s in run.steps if s.kind == Kind.LLM and (s.http_status or not s.is_error))
    return run.cost_usd is None and any((step.http_status or 0) < 400 for step in answered)


def _as_if_paid(recording: Recording) -> Recording:
    """A served call costs nothing, and an assertion on cost could then never fail."""
    spans = (
        replace(span, attributes={k: v for k, v in span.attributes.items() if k != attr.SERVED})
        for span in recording.spans
    )
    return Recording(recording.run_id, tuple(spans))

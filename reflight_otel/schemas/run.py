"""A stored run as people read it. Unknown tokens and cost are None, never 0."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final, Literal, TypeAlias

Severity: TypeAlias = Literal["warn", "fail"]
Verdict: TypeAlias = Literal["pass", "warn", "fail"]

RULE_SOURCE: Final = "rule"
"""The source of the findings that every run gets without being asked."""
JUDGE_AGENT: Final = "reflight-judge"
"""The name and agent of the runs that hold the judge's own calls."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSummary:
    """A row of the `runs` view."""

    run_id: str
    trace_id: str
    name: str | None
    agent: str | None
    task: str | None
    status: str
    verdict: Verdict
    started_at: datetime
    duration_ms: float
    """Up to the last thing recorded, if the run has not ended."""
    llm_calls: int
    tool_calls: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    """None if the cost of any answered call is unknown."""
    known_cost_usd: float | None
    """The sum over the calls whose cost is known."""
    final_text: str | None
    forked_from: str | None
    exit_status: int | None
    error: str | None
    replayable: bool
    no_replay_reason: str | None
    source: str | None
    """What the run was imported from."""
    batch_id: str | None
    attempt: int | None
    """Its place in a batch of repeated runs, from 0."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One call. The fields that do not apply to its kind are None."""

    step: int
    span_id: str
    kind: str
    """`llm`, `tool`, `http`, `mcp`, `checkpoint` or `input`."""
    name: str
    """The tool's name, or the API, such as `openai.chat`."""
    within: int | None
    """The step of the tool call that made this call."""
    started_at: datetime
    duration_ms: float | None
    """None if the call never finished."""
    outcome: str | None
    is_error: bool
    error: str | None
    result: str | None
    """The model's text, or the tool's result: a string as it is, anything else as JSON."""
    arguments: Any
    call_id: str | None
    provider: str | None
    request_model: str | None
    model: str | None
    http_status: int | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    requested_tools: tuple[str, ...]
    finish_reason: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """Something wrong with a run."""

    run_id: str
    step: int | None
    label: str
    severity: Severity
    fingerprint: str
    """The same for every sighting of one bug."""
    detail: str
    source: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Run(RunSummary):
    steps: tuple[Step, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    """Warnings given while recording."""

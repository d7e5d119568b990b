"""A run as a timeline in the terminal."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from reflight_otel.cli import render
from reflight_otel.cli.render import COLOURS, Cell, count_of, echo, one_line, styled
from reflight_otel.schemas.attributes import Kind, Outcome, RunStatus
from reflight_otel.schemas.run import Run, Step

_ARGUMENTS_SHOWN = 60


def print_timeline(run: Run) -> None:
    title = [styled(one_line(run.name or "run"), "bold"), one_line(run.run_id)]
    title += [styled(word, COLOURS[word]) for word in (run.status, run.verdict)]
    echo("  ".join(title))
    echo(styled(" · ".join(_facts(run)), "dim"))
    _print_field("task", run.task)
    _print_field("forked from", run.forked_from)
    _print_field("imported from", run.source)
    echo()
    for finding in run.findings:
        where = "" if finding.step is None else f" at step {finding.step}"
        detail = f": {finding.detail}" if finding.detail else ""
        text = f"{finding.label}{where}{detail}"
        _print_field(finding.severity, text, COLOURS.get(finding.severity))
    if run.findings:
        echo()
    if run.steps:
        rows = [_cells(run, step, depth) for step, depth in _nested(run.steps)]
        header = ("step", "at", "took", "tokens", "cost", "call")
        render.print_table(header, rows, right=range(5), flexible={5})
    else:
        echo("No calls were recorded.")
    if any(endings := list(_endings(run))):
        echo()
    for label, text, colour in endings:
        _print_field(label, text, colour)


def _facts(run: Run) -> Iterator[str]:
    yield render.local_time(run.started_at)
    yield render.duration(run.duration_ms)
    yield count_of(run.llm_calls, "model call")
    yield count_of(run.tool_calls, "tool call")
    if run.llm_calls:
        yield f"tokens {render.tokens(run.input_tokens, run.output_tokens)}"
        yield f"cost {render.run_cost(run)}"
    if run.exit_status:
        yield f"exit status {run.exit_status}"


def _endings(run: Run) -> Iterator[tuple[str, str, str | None]]:
    if run.final_text:
        yield "final text", render.clip(one_line(run.final_text), 400), None
    if run.error:
        yield "error", run.error, "red"
    if run.status == RunStatus.INCOMPLETE:
        yield "incomplete", "a process died, or some of its calls could not be stored", "yellow"
    if run.no_replay_reason:
        yield "not replayable", run.no_replay_reason, "yellow"
    for note in run.notes:
        yield "note", note, "yellow"


def _print_field(label: str, text: str | None, colour: str | None = None) -> None:
    if text:
        echo(f"{styled(one_line(label) + ':', colour or 'dim')} {one_line(text)}")


def _nested(steps: Sequence[Step]) -> Iterator[tuple[Step, int]]:
    """Each step with its depth, directly under the tool call that made it."""
    inside: dict[int | None, list[Step]] = defaultdict(list)
    for step in steps:
        is_nested = step.within is not None and step.within < step.step
        inside[step.within if is_nested else None].append(step)
    stack = [(step, 0) for step in reversed(inside[None])]
    while stack:
        step, depth = stack.pop()
        yield step, depth
        stack += [(child, depth + 1) for child in reversed(inside[step.step])]


def _cells(run: Run, step: Step, depth: int) -> list[Cell]:
    at_ms = (step.started_at - run.started_at).total_seconds() * 1000
    was_refused = step.is_error and step.input_tokens is None
    is_billed = step.kind == Kind.LLM and not was_refused
    indent = "  " * (depth - 1) + "└ " if depth else ""
    colour = "cyan" if step.kind == Kind.LLM else None
    if step.is_error or step.duration_ms is None:
        colour = "red" if step.is_error else "yellow"
    return [
        Cell(str(step.step), "bold"),
        Cell(render.duration(at_ms), "dim"),
        Cell("" if step.duration_ms is None else render.duration(step.duration_ms)),
        Cell(render.tokens(step.input_tokens, step.output_tokens) if is_billed else ""),
        Cell(render.dollars(step.cost_usd) if is_billed else ""),
        Cell(indent + describe_step(run, step), colour),
    ]


def describe_step(run: Run, step: Step) -> str:
    return one_line(f"{_call(step)} {_answer(run, step)}")


def _call(step: Step) -> str:
    if step.kind == Kind.LLM:
        return step.request_model or step.model or step.name
    if step.kind == Kind.TOOL:
        arguments = render.clip(one_line(format_arguments(step.arguments)), _ARGUMENTS_SHOWN)
        return f"{step.name}({arguments})"
    return f"{step.kind} {step.name}"


def format_arguments(arguments: Any) -> str:
    if isinstance(arguments, dict):
        return ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
    return "" if arguments is None else json.dumps(arguments, ensure_ascii=False)


def _answer(run: Run, step: Step) -> str:
    if step.duration_ms is None:
        return "… in flight" if run.status == RunStatus.RUNNING else "… never finished"
    if step.is_error:
        text, status = step.error or step.result or "", f"HTTP {step.http_status}"
        if (step.http_status or 0) >= 400 and not text.startswith(status):
            text = f"{status}: {text}" if text else status
        return f"✗ {text}"
    said = [f"calls {', '.join(step.requested_tools)}"] if step.requested_tools else []
    if step.result:
        said.append(step.result)
    elif step.kind == Kind.HTTP and step.http_status:
        said.append(f"HTTP {step.http_status}")
    early = f"[{step.outcome}] " if step.outcome in (Outcome.CLOSED, Outcome.CANCELLED) else ""
    return early + (f"→ {' · '.join(said)}" if said else "")

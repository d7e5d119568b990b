"""Many attempts at one case, each stored as it finishes."""

import os
import secrets
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from reflight_otel.harness.attempt_specs import first_spec
from reflight_otel.harness.attempt_store import AttemptStore
from reflight_otel.harness.attempts import Attempt, AttemptSpec, Outcome, run_attempt
from reflight_otel.harness.cases import Case
from reflight_otel.harness.executors import Executor
from reflight_otel.harness.sandboxes.base import SandboxOptions
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout


class Stop(StrEnum):
    BUDGET = "budget"
    UNKNOWN_COST = "unknown_cost"
    """There was a budget, and an attempt whose cost could not be counted against it."""
    INTERRUPTED = "interrupted"


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    batch_id: str
    case: Case
    model: str | None
    n: int
    """How many attempts were asked for."""
    attempts: tuple[Attempt, ...]
    """Those that finished, by number, sandbox errors included."""
    stopped: Stop | None = None
    sandbox: str = "local"

    @property
    def measured(self) -> tuple[Attempt, ...]:
        """The attempts that say something about the agent."""
        return tuple(a for a in self.attempts if a.outcome != Outcome.SANDBOX_ERROR)

    @property
    def known_cost_usd(self) -> float:
        return sum(attempt.known_cost_usd for attempt in self.attempts)


def new_batch_id() -> str:
    return secrets.token_hex(8)


def run_batch(
    case: Case,
    *,
    n: int,
    executor: Executor,
    model: str | None = None,
    sandbox: SandboxOptions | str = "local",
    budget: float | None = None,
    on_attempt: Callable[[Attempt], None] | None = None,
    batch_id: str | None = None,
    project: Path | None = None,
    layout: Layout | None = None,
) -> Batch:
    """No attempt starts once `budget` is spent. Ctrl-C ends the batch, and is not raised."""
    options = SandboxOptions(sandbox) if isinstance(sandbox, str) else sandbox
    project, layout = project or Path(os.getcwd()), layout or Layout.find()
    spec = first_spec(case, model, options, project, layout)
    batch_id = batch_id or new_batch_id()
    attempts: list[Attempt] = []
    stopped: Stop | None = None

    def specs() -> Iterator[AttemptSpec]:
        nonlocal stopped
        shared = None
        for number in range(n):
            if stopped := _over(budget, attempts):
                return
            shared = shared or executor.share(project)
            yield replace(spec, number=number, batch_id=batch_id, project=shared)

    def keep(attempt: Attempt) -> None:
        store.add(attempt)
        attempts.append(attempt)
        if attempt.broken_case:
            raise ReflightError(attempt.broken_case)
        if on_attempt:
            on_attempt(attempt)

    with closing(AttemptStore(case, layout, local=options.name == "local")) as store:
        try:
            _consume(executor.map_unordered(run_attempt, specs()), keep)
        except KeyboardInterrupt:
            stopped = Stop.INTERRUPTED
    return Batch(
        batch_id=batch_id,
        case=case,
        model=model,
        n=n,
        attempts=tuple(sorted(attempts, key=lambda attempt: attempt.number)),
        stopped=stopped,
        sandbox=options.name,
    )


def _over(budget: float | None, attempts: list[Attempt]) -> Stop | None:
    if budget is None:
        return None
    if sum(attempt.known_cost_usd for attempt in attempts) >= budget:
        return Stop.BUDGET
    return Stop.UNKNOWN_COST if any(map(_is_unpriced, attempts)) else None


def _is_unpriced(attempt: Attempt) -> bool:
    """A timeout cuts a call off before it reports its usage, and that is no reason to stop."""
    return attempt.cost_usd is None and attempt.outcome != Outcome.TIMED_OUT


def _consume(
    results: Generator[tuple[int, Attempt], None, None], keep: Callable[[Attempt], None]
) -> None:
    """A Ctrl-C during `keep` goes to the executor afterwards, which hands over what it has."""
    pressed: list[int] = []
    with closing(results), suppress(StopIteration):
        while True:
            _, attempt = results.throw(KeyboardInterrupt()) if pressed else next(results)
            with _noting_interrupts() as pressed:
                keep(attempt)


@contextmanager
def _noting_interrupts() -> Iterator[list[int]]:
    pressed: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return
    before = signal.signal(signal.SIGINT, lambda number, _frame: pressed.append(number))
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)

"""Replays stored runs against today's code, and groups those that diverge by cause."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from reflight_otel.api.access import reading
from reflight_otel.api.lookup import resolve, stored_recording
from reflight_otel.api.programs import Program, function_command, program_for
from reflight_otel.api.store import Store
from reflight_otel.capture.settings import Settings
from reflight_otel.harness.executors import Executor
from reflight_otel.harness.impact_jobs import Job, Outcome, not_replayed, replay_run
from reflight_otel.replay.options import Options
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import ReflightError, ReplayRefused
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.run import JUDGE_AGENT
from reflight_otel.schemas.span import Recording

TIMEOUT_S = 120.0
_RUNS_AT_ONCE = 25


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """How each run is replayed."""

    layout: Layout
    command: Sequence[str] = ()
    agent: str | None = None
    options: Options = field(default_factory=Options)
    settings: Settings = field(default_factory=Settings)
    timeout_s: float = TIMEOUT_S
    warm: bool = True

    def __post_init__(self) -> None:
        if self.command and self.agent:
            raise ReflightError("give either --agent or a command, not both")
        if self.agent:
            function_command(self.agent)


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    cause: str
    run_ids: tuple[str, ...]
    """Newest first."""
    example: Outcome


@dataclass(frozen=True, slots=True, kw_only=True)
class Impact:
    matched: tuple[str, ...]
    matched_in_part: tuple[str, ...]
    """Incomplete recordings, which matched as far as they go."""
    diverged: tuple[Group, ...]
    not_replayed: tuple[Group, ...]
    not_reached: tuple[str, ...]
    """Left over after Ctrl-C."""
    remarks: Mapping[str, int]
    """On the runs that matched, with how many each applies to."""


def choose_runs(
    layout: Layout,
    *,
    where: str | None = None,
    name: str | None = None,
    since: datetime | None = None,
    limit: int | None = None,
) -> list[str]:
    """Newest first. A run that has not ended, and a judge's, are left out."""
    with reading(layout) as connection:
        resolve(connection, "last", layout)  # Says what to do about an empty store.
    condition = (where or "true").strip().removesuffix(";")
    query = f"""
        SELECT run_id FROM runs WHERE ({condition}
        ) AND status != 'running' AND agent IS DISTINCT FROM $judge
        AND ($name IS NULL OR $name IN (name, agent))
        AND ($since::TIMESTAMPTZ IS NULL OR started_at >= $since)
        ORDER BY started_at DESC, run_id
    """
    rows = Store(layout).sql(query, {"judge": JUDGE_AGENT, "name": name, "since": since})
    if not rows:
        raise ReflightError("no run that has ended matches; `reflight runs` lists them")
    return [row["run_id"] for row in rows[:limit]]


class Survey:
    def __init__(self, plan: Plan, executor: Executor) -> None:
        self.plan, self.executor = plan, executor
        self._project = executor.share(Path.cwd())

    def replay(self, run_ids: Sequence[str], on_outcome: Callable[[], None]) -> Impact:
        """After Ctrl-C it returns what has finished."""
        outcomes: dict[str, Outcome] = {}

        def add(outcome: Outcome) -> None:
            outcomes[outcome.run_id] = outcome
            on_outcome()

        try:
            for _, outcome in self.executor.map_unordered(replay_run, self.jobs(run_ids, add)):
                add(outcome)
        except KeyboardInterrupt:
            if not outcomes:
                raise
        in_order = [outcomes[run_id] for run_id in run_ids if run_id in outcomes]
        return Impact(
            matched=tuple(o.run_id for o in in_order if o.state == "matched"),
            matched_in_part=tuple(o.run_id for o in in_order if o.state == "matched_in_part"),
            diverged=_grouped(o for o in in_order if o.state == "diverged"),
            not_replayed=_grouped(o for o in in_order if o.state == "not_replayed"),
            not_reached=tuple(run_id for run_id in run_ids if run_id not in outcomes),
            remarks=Counter(remark for outcome in in_order for remark in outcome.remarks),
        )

    def jobs(self, run_ids: Sequence[str], refused: Callable[[Outcome], None]) -> Iterator[Job]:
        plan = self.plan
        for start in range(0, len(run_ids), _RUNS_AT_ONCE):
            # The store is let go in between, so that recorders can fold into it.
            with reading(plan.layout) as connection:
                page = [stored_recording(connection, i) for i in run_ids[start:][:_RUNS_AT_ONCE]]
            for recording, local in page:
                try:
                    program = self._program(recording, local)
                except ReflightError as error:
                    refused(not_replayed(recording.run_id, error))
                    continue
                yield Job(
                    recording=recording,
                    program=program,
                    options=plan.options,
                    settings=plan.settings,
                    timeout_s=plan.timeout_s,
                    project=self._project,
                    store=None if self._project.digest else plan.layout,
                    warm=plan.warm,
                )

    def _program(self, recording: Recording, local: bool) -> Program:
        if not recording.spans:
            raise ReplayRefused("the run was deleted meanwhile")
        if reason := recording.root and recording.root.text(attr.RUN_NO_REPLAY):
            raise ReplayRefused(reason)
        plan = self.plan
        if not (local or plan.command or plan.agent):
            raise ReplayRefused(
                "the run was not recorded into this store, so its command is not run unasked. "
                "Give the command after --, or a function with --agent module:function."
            )
        return program_for(recording, plan.command, plan.agent, local=local, store=plan.layout)


def _grouped(outcomes: Iterable[Outcome]) -> tuple[Group, ...]:
    by_cause: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        by_cause[outcome.cause].append(outcome)
    groups = (
        Group(cause=cause, run_ids=tuple(o.run_id for o in found), example=found[0])
        for cause, found in by_cause.items()
    )
    return tuple(sorted(groups, key=lambda group: (-len(group.run_ids), group.cause)))

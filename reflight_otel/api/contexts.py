"""`recording()`: a run's boundary, drawn by hand."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Generic, TypeVar

from reflight_otel.api import handover, recorders
from reflight_otel.capture.identity import Identity, application_span
from reflight_otel.capture.limits import Governor
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.capture.redaction.rules import Rule
from reflight_otel.capture.scope import Scope, current, entered
from reflight_otel.capture.settings import Settings
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording

T = TypeVar("T")
StrPath = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class RunHandle:
    """The run that a block records or replays."""

    run_id: str
    trace_id: str
    task: str | None


class Block(Generic[T]):
    """Works with both `with` and `async with`."""

    def __init__(self, manager: AbstractContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        return self._manager.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._manager.__exit__(kind, error, traceback)

    async def __aenter__(self) -> T:
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)


def recording(
    name: str | None = None,
    *,
    task: str | None = None,
    agent: str | None = None,
    directory: StrPath | None = None,
    tools: Sequence[str] = (),
    http: Sequence[str] = (),
    discover: bool | None = None,
    volatile: Sequence[str] = (),
    redact: Rule | Sequence[Rule] = (),
    governor: Governor | None = None,
) -> Block[RunHandle]:
    """Record the calls made in a block, and in the threads and tasks that it starts, as one run.

    The arguments add to the `REFLIGHT_*` variables. Inside a replay the block is replayed.
    """
    settings = Settings.from_environment().override(
        name=name,
        task=task,
        agent=agent,
        tools=tools,
        http=http,
        discover=discover,
        volatile=volatile,
        redact=redact,
        governor=governor,
    )
    return Block(record_block(settings, Layout.find(directory)))


@contextmanager
def record_block(settings: Settings, layout: Layout) -> Iterator[RunHandle]:
    recorders.prepare(settings)
    if (outer := current()) and not isinstance(outer.policy, Recorder):
        replay: Any = outer.policy
        if settings.redact:
            replay.use_rules(settings.redact)
        yield handle_of(replay.index.recording)
        return
    if outer and isinstance(outer.policy, Recorder) and handover.ATTEMPT in os.environ:
        run, joined = outer.policy.run, outer.policy
        if settings.redact:
            run.use(Redactor(settings.redact))
        if settings.governor != outer.settings.governor:
            joined = recorders.recorder_for(run, settings, layout)
        with entered(replace(outer, policy=joined, settings=settings)):
            yield RunHandle(run.identity.run_id, run.identity.trace_id, settings.task)
        return
    identity = Identity.new(application_span())
    recorder = recorders.new_recorder(
        identity,
        layout,
        settings,
        lambda: recorders.root_attributes(settings, recorders.own_command(for_block=True)),
    )
    with entered(scope := Scope(recorder, settings)), recorders.finishing(scope, recorder):
        yield RunHandle(identity.run_id, identity.trace_id, settings.task)


def handle_of(loaded: Recording) -> RunHandle:
    task = loaded.root.text(attr.RUN_TASK) if loaded.root else None
    return RunHandle(loaded.run_id, loaded.spans[0].trace_id, task)


def set_final_text(text: str) -> None:
    """Say what the run's answer is. Without this it is the model's last text."""
    if scope := current():
        scope.policy.set_final_text(str(text))

"""`recording()` and `replaying()`: a run's boundary, drawn by hand."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Generic, TypeVar

from reflight_otel.api import recorders
from reflight_otel.capture.identity import Identity, application_span
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.scope import Scope, current, entered
from reflight_otel.capture.settings import Settings
from reflight_otel.instrument import patching
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import ReplayDivergence, ReplayRefused
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording

if TYPE_CHECKING:
    from reflight_otel.api.replays import Replay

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
) -> Block[RunHandle]:
    """Record the calls made in a block, and in the threads and tasks that it starts, as one run.

    The arguments add to the `REFLIGHT_*` variables. Inside a replay the block is replayed.
    """
    settings = Settings.from_environment().override(
        name=name, task=task, agent=agent, tools=tools, http=http, discover=discover
    )
    return Block(record_block(settings, Layout.find(directory)))


@contextmanager
def record_block(settings: Settings, layout: Layout) -> Iterator[RunHandle]:
    recorders.prepare(settings)
    if (outer := current()) and not isinstance(outer.policy, Recorder):
        yield handle_of(outer.policy.index.recording)  # type: ignore[attr-defined]
        return
    identity = Identity.new(application_span())
    run = recorders.new_run(
        identity, layout, lambda: recorders.root_attributes(settings, recorders.own_command())
    )
    recorder = Recorder(run)
    with entered(scope := Scope(recorder, settings)), recorders.finishing(scope, recorder):
        yield RunHandle(identity.run_id, identity.trace_id, settings.task)


def replaying(
    run: StrPath = "last",
    *,
    directory: StrPath | None = None,
    match: str = "strict",
    live_tools: bool = False,
    allow_tools: Sequence[str] = (),
    allow_network: Sequence[str] = (),
    allow_subprocess: Sequence[str] = (),
) -> Block[RunHandle]:
    """Answer the calls made in a block from a recording: a run's name or id, or a file.

    Raises `ReplayDivergence` when the block does anything else, and again as the block ends, even
    if it was caught. An exception that the recorded run raised is raised as it was.
    """
    from reflight_otel.api.replays import Replay
    from reflight_otel.api.store import load_recording
    from reflight_otel.replay.options import Options

    options = Options(
        match=match,
        live_tools=live_tools,
        allow_tools=as_tuple(allow_tools),
        allow_network=as_tuple(allow_network),
        allow_subprocess=as_tuple(allow_subprocess),
    )
    with entered(None):
        loaded, _ = load_recording(os.fspath(run), Layout.find(directory))
        return Block(replay_block(Replay.prepare(loaded, options)))


def as_tuple(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@contextmanager
def replay_block(replay: "Replay") -> Iterator[RunHandle]:
    from reflight_otel.api.replays import in_words

    settings = replay.settings(Settings.from_environment())
    recorders.prepare(settings)
    if patching.missing:
        raise ReplayRefused(patching.missing[0])
    try:
        with (
            _set_for_now(replay.placeholders()),
            entered(Scope(replay.replayer(settings), settings)),
        ):
            yield handle_of(replay.recording)
    except (KeyboardInterrupt, ReplayDivergence):
        raise
    except BaseException as error:
        result = replay.conclude(crash=in_words(error))
        if stop := result.divergence or result.stopped_early:
            raise stop.error() from error
        raise
    result = replay.conclude()
    if stop := result.divergence or result.stopped_early:
        raise stop.error()


def handle_of(loaded: Recording) -> RunHandle:
    task = loaded.root.text(attr.RUN_TASK) if loaded.root else None
    return RunHandle(loaded.run_id, loaded.spans[0].trace_id, task)


@contextmanager
def _set_for_now(variables: dict[str, str]) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in variables.items():
            if os.environ.get(name) == value:
                del os.environ[name]


def set_final_text(text: str) -> None:
    """Say what the run's answer is. Without this it is the model's last text."""
    if scope := current():
        scope.policy.set_final_text(str(text))

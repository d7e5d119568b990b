"""`replaying()` and `forking()`."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from reflight_otel.api import recorders
from reflight_otel.api.contexts import Block, RunHandle, StrPath, handle_of
from reflight_otel.api.notices import notify
from reflight_otel.api.replays import Replay, in_words
from reflight_otel.capture.identity import Identity, application_span
from reflight_otel.capture.limits import Governor
from reflight_otel.capture.redaction.rules import Rule
from reflight_otel.capture.scope import Scope, entered
from reflight_otel.capture.settings import Settings
from reflight_otel.replay.fork import Fork
from reflight_otel.replay.options import Options
from reflight_otel.replay.replayer import redactor_for
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import ReflightError, ReplayDivergence
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording


def replaying(
    run: StrPath = "last",
    *,
    directory: StrPath | None = None,
    match: str = "strict",
    live_tools: bool = False,
    allow_tools: Sequence[str] = (),
    allow_network: Sequence[str] = (),
    allow_subprocess: Sequence[str] = (),
    volatile: Sequence[str] = (),
    redact: Rule | Sequence[Rule] = (),
) -> Block[RunHandle]:
    """Answer the calls made in a block from a recording: a run's name or id, or a file.

    Raises `ReplayDivergence` when the block does anything else, and again as the block ends, even
    if it was caught. An exception that the recorded run raised is raised as it was.
    """
    options = Options(
        match=match,
        live_tools=live_tools,
        allow_tools=_as_tuple(allow_tools),
        allow_network=_as_tuple(allow_network),
        allow_subprocess=_as_tuple(allow_subprocess),
    )
    settings = Settings.from_environment().override(volatile=volatile, redact=redact)
    return Block(replay_block(Replay.prepare(_load(run, directory), options), settings))


def forking(
    run: StrPath = "last",
    *,
    at: int | None = None,
    set_result: Mapping[int, Any] | None = None,
    name: str | None = None,
    directory: StrPath | None = None,
    allow_tools: Sequence[str] = (),
    redact: Rule | Sequence[Rule] = (),
    governor: Governor | None = None,
) -> Block[RunHandle]:
    """Serve a run's steps before `at`, or up to the first that differs; then go live.

    The block is recorded as a new run. `set_result` gives steps other results, as JSON values.
    """
    try:
        results = tuple((step, json.dumps(value)) for step, value in (set_result or {}).items())
    except (TypeError, ValueError) as error:
        raise ReflightError(f"set_result takes JSON values: {error}") from None
    options = Options(fork=True, at=at, results=results, allow_tools=_as_tuple(allow_tools))
    settings = Settings.from_environment().override(name=name, redact=redact, governor=governor)
    replay = Replay.prepare(_load(run, directory), options)
    return Block(fork_block(replay, settings, Layout.find(directory)))


def _load(run: StrPath, directory: StrPath | None) -> Recording:
    from reflight_otel.api.store import load_recording

    with entered(None):
        return load_recording(os.fspath(run), Layout.find(directory))[0]


def _as_tuple(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@contextmanager
def replay_block(replay: Replay, given: Settings) -> Iterator[RunHandle]:
    redactor_for(replay.recording, given.redact)
    settings = replay.prepare_seams(given)
    scope = Scope(replay.replayer(settings), settings)
    with judging(replay), _set_for_now(replay.placeholders()), entered(scope):
        yield handle_of(replay.recording)


@contextmanager
def fork_block(replay: Replay, given: Settings, layout: Layout) -> Iterator[RunHandle]:
    redactor_for(replay.recording, given.redact)
    settings = replay.prepare_seams(replay.fork_settings(given))
    identity, parent = Identity.new(application_span()), replay.recording.run_id
    recorder = recorders.new_recorder(
        identity,
        layout,
        settings,
        lambda: {**recorders.root_attributes(settings, None), attr.RUN_FORKED_FROM: parent},
    )
    scope = Scope(Fork(replay.replayer(settings), recorder), settings)
    with entered(scope), recorders.finishing(scope, recorder), judging(replay):
        yield RunHandle(identity.run_id, identity.trace_id, settings.task)


@contextmanager
def judging(replay: Replay) -> Iterator[None]:
    """Raise, as the block ends, whatever stopped the replay and was swallowed."""
    try:
        yield
    except (KeyboardInterrupt, ReplayDivergence):
        raise
    except BaseException as error:
        _raise_if_stopped(replay, error)
        raise
    _raise_if_stopped(replay, None)
    if replay.index.kill and replay.board.entries("killed"):
        raise replay.index.kill


def _raise_if_stopped(replay: Replay, error: BaseException | None) -> None:
    result = replay.conclude(crash=in_words(error))
    for effect in result.unasked:
        notify(effect)
    if stop := result.divergence or result.stopped_early:
        raise stop.error() from error


@contextmanager
def _set_for_now(variables: dict[str, str]) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in variables.items():
            if os.environ.get(name) == value:
                del os.environ[name]

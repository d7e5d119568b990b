"""The verdict on a replay that has ended."""

from dataclasses import dataclass
from typing import Any

from reflight_otel.replay import explain
from reflight_otel.replay.board import Board
from reflight_otel.replay.databases import state_of
from reflight_otel.replay.explain import Divergence
from reflight_otel.replay.index import Index
from reflight_otel.replay.options import Match, Options
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, RunStatus
from reflight_otel.schemas.difference import Difference
from reflight_otel.schemas.span import Span
from reflight_otel.schemas.values import read_plain

_FILES_NAMED = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    run_id: str
    divergence: Divergence | None
    """None when the program did what the recording holds, even if that was to fail."""
    stopped_early: Divergence | None
    """Where an incomplete recording ran out, with nothing different until then."""
    steps: int
    """How many the recording has."""
    llm_calls: int
    tool_calls: int
    recorded_status: str
    final_text: str | None
    """What the program set or its agent function returned, if anything."""
    files_written: tuple[str, ...]
    unasked: tuple[str, ...] = ()
    """In words, the calls of tools' functions that were not recorded, and ran for real."""
    masked_values: int
    """How many of the values that were served are masks."""
    notes: tuple[str, ...]
    crash: str | None = None
    """The exception that ended the program, in words."""
    killed: bool = False
    """The governor's recorded kill struck again."""
    made: tuple[int, ...] = ()
    """With `Options.witness`: the step that answered each call, in the order of the calls."""
    ran: tuple[dict[str, Any], ...] = ()
    """With `Options.witness`: how each tool that really ran ended."""

    def effects(self) -> list[str]:
        """What the replay did to the world, in words."""
        if not (files := self.files_written):
            return list(self.unasked)
        more = f" and {len(files) - _FILES_NAMED:,} more" if len(files) > _FILES_NAMED else ""
        return [*self.unasked, f"the program changed {', '.join(files[:_FILES_NAMED])}{more}"]


def conclude(
    index: Index, board: Board, options: Options, *, crash: str | None, exit_status: int | None
) -> Result:
    """`crash` is the exception that ended the program, in words."""
    root = index.recording.root
    status = (root and root.text(attr.RUN_STATUS)) or RunStatus.INCOMPLETE
    stop = next((Divergence(**entry) for entry in board.entries("stop")), None)
    early = stop if stop and stop.end_of_recording else None
    unused = [call for call in index.calls if not board.is_taken(call.step)]
    may_be_unused = options.match == Match.LOOKUP or (options.fork and options.at is None)
    if stop is None and unused and not may_be_unused:
        stop = explain.left_over(unused, crash)
    if stop is None and not index.cut_short:
        recorded_exit = root.integer(attr.RUN_EXIT_STATUS) if root else None
        stop = _other_ending(status, recorded_exit, crash, exit_status)
        stop = stop or (_other_crash(root, crash) if root and exit_status else None)
    used = [
        call.kind
        for call in index.calls
        if board.is_taken(call.step) and not board.is_withheld(call.step)
    ]
    final_text = next(reversed(board.entries("final_text")), None)
    notes = board.entries("note") + board.entries("fork")[:1] + _other_answer(root, final_text)
    changed = [name for name, path, was in board.entries("database") if state_of(path) != was]
    return Result(
        run_id=index.recording.run_id,
        divergence=None if early else stop,
        stopped_early=early,
        steps=index.steps,
        llm_calls=used.count(Kind.LLM),
        tool_calls=used.count(Kind.TOOL),
        recorded_status=str(status),
        final_text=final_text,
        files_written=tuple(dict.fromkeys(board.entries("file") + changed)),
        unasked=tuple(dict.fromkeys(board.entries("unasked"))),
        masked_values=sum(board.entries("masked")),
        notes=tuple(dict.fromkeys(notes)),
        crash=crash,
        killed=bool(board.entries("killed")),
        made=tuple(board.entries("made")),
        ran=tuple(board.entries("ran")),
    )


def _other_crash(root: Span, crash: str | None) -> Divergence | None:
    recorded = str(read_plain(root.data(attr.ERROR))) if attr.ERROR in root.payloads else None
    if not (crash and recorded) or crash.partition(":")[0] == recorded.partition(":")[0]:
        return None
    reason = "every call matched, but the program failed in another way"
    change = str(Difference("error", recorded.partition("\n")[0], crash))
    return Divergence(reason=reason, change=change, other_ending=True)


def _other_answer(root: Span | None, text: str | None) -> list[str]:
    if root is None or text is None or attr.FINAL_TEXT not in root.payloads:
        return []
    before = root.payloads[attr.FINAL_TEXT].text
    return [] if before == text else [f"the final text differs: {Difference('', before, text)}"]


def _other_ending(
    status: str, recorded_exit: int | None, crash: str | None, exit_status: int | None
) -> Divergence | None:
    if exit_status is None:
        return None
    if recorded_exit is None:
        if not crash or status != RunStatus.COMPLETED:
            return None
        recorded_exit = 0
    if exit_status == recorded_exit:
        return None
    reason = (
        f"every call matched, but the program ended with status {exit_status}"
        f"{f' ({crash})' if crash else ''}, and with {recorded_exit} when it was recorded"
    )
    return Divergence(reason=reason, other_ending=True)

"""The last step in reading an answer, whatever its format."""

from collections.abc import Iterable

from reflight_otel.providers.wire import joined
from reflight_otel.schemas.messages import Message, Part, Reasoning, Text, ToolRequest


def answer(parts: Iterable[Part], reason: str | None) -> Message:
    """Join neighbouring pieces of text, so that a stream reads like the same answer sent whole."""
    merged: list[Part] = []
    run: list[Text | Reasoning] = []
    for part in (*parts, None):
        if run and type(part) is not type(run[0]):
            if content := joined(piece.content for piece in run):
                merged.append(type(run[0])(content))
            run = []
        if isinstance(part, Text | Reasoning):
            run.append(part)
        elif part is not None:
            merged.append(part)
    # Several APIs say only that the model stopped, even when it stopped to call a tool.
    if reason == "stop" and any(isinstance(part, ToolRequest) for part in merged):
        reason = "tool_call"
    return Message("assistant", tuple(merged), reason)

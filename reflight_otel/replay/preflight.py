"""What stops a replay before the program starts."""

from reflight_otel.capture.seal import key_from_environment
from reflight_otel.capture.verify import State, verify
from reflight_otel.replay.options import Options, allows
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Capture
from reflight_otel.schemas.errors import ReplayRefused
from reflight_otel.schemas.span import Recording


def check(recording: Recording, options: Options, *, before_step: int | None = None) -> None:
    newest = max((span.integer(attr.FORMAT) or 0 for span in recording.spans), default=0)
    if newest > attr.FORMAT_VERSION:
        raise ReplayRefused(
            f"run {recording.run_id} is in format {newest}, and this version reads format "
            f"{attr.FORMAT_VERSION}. Upgrade reflight-otel."
        )
    if reason := recording.root and recording.root.text(attr.RUN_NO_REPLAY):
        raise ReplayRefused(f"run {recording.run_id} cannot be replayed: {reason}")
    verification = verify(recording, key_from_environment())
    if verification.state == State.DAMAGED:
        said = "cannot be replayed" if verification.withheld else "is damaged"
        raise ReplayRefused(f"run {recording.run_id} {said}: {verification.problem}")
    if not options.live_tools:
        _check_tools(recording, options, before_step)


def _check_tools(recording: Recording, options: Options, before_step: int | None) -> None:
    uncaught = {
        name: None
        for span in recording.calls[:before_step]
        if span.text(attr.TOOL_CAPTURE) == Capture.INFERRED
        and not span.text(attr.WITHIN)
        and not allows(options.allow_tools, name := span.text(attr.CALL) or "")
    }
    if uncaught:
        first, many = next(iter(uncaught)), len(uncaught) > 1
        raise ReplayRefused(
            f"the tool{'s' * many} {', '.join(uncaught)} {'were' if many else 'was'} not caught "
            "when this run was recorded, so a replay would run the real thing. Record again with "
            f"--tool module:function or @tool; or, if running it is harmless, replay with "
            f"--allow-tool {first}."
        )

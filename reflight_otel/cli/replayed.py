"""What `replay` says once the program has ended."""

from reflight_otel.api.launch import Replayed
from reflight_otel.api.notices import notify
from reflight_otel.api.outputs import has_answer
from reflight_otel.api.reachable import NO_CALLS
from reflight_otel.cli import render
from reflight_otel.cli.recorded import calls
from reflight_otel.schemas.difference import ABSENT
from reflight_otel.schemas.span import Recording


def report_replayed(
    replayed: Replayed, recording: Recording, ref: str, *, as_json: bool = False
) -> None:
    result = replayed.result
    if as_json:
        ending = {"exit_status": replayed.finished.status, "same_stdout": replayed.same_stdout}
        render.print_json({"matched": not result.divergence, **render.plain(result), **ending})
        return
    for note in result.notes:
        notify(note)
    if result.masked_values:
        notify(f"the replay served {render.count_of(result.masked_values, 'masked value')}")
    for effect in result.effects():
        notify(effect)
    if divergence := result.divergence:
        notify(str(divergence))
        if divergence.step is not None and divergence.step < result.steps:
            render.hint(f"Next: {render.next_command('show', ref, '--step', str(divergence.step))}")
        return
    made = calls(result.llm_calls, result.tool_calls)
    if result.stopped_early:
        notify(f"replay matched as far as the recording goes: {made}")
        notify(f"the recorded run is {result.recorded_status}; {result.stopped_early.reason}")
        return
    output = "; the same output" if replayed.same_stdout else ""
    notify(f"replay matched: {made}{output}")
    if not recording.calls:
        notify(NO_CALLS)
    if replayed.outputs and not replayed.same_stdout:
        change = replayed.outputs.change()
        why = ", as it does if a tool prints" if change.after is ABSENT else ""
        notify(f"the output differs from the recorded one{why}\n  {change}")
    elif not has_answer(recording):
        render.hint("The answer was not compared: `reflight record` or set_final_text() keeps it.")
    if result.recorded_status != "completed":
        notify(f"the recorded run itself ended as {result.recorded_status}")

import asyncio
import json

import pytest

from reflight_otel import compat as reflight
from tests.compat.programs import Scripted, loop, said
from tests.support.shared import shared_data


def settings_of(run_dir):
    request = reflight.read_events(run_dir)[1]["request"]
    return {name: value for name, value in request.items() if name != "messages"}


def with_tool_calls(run_dir, *calls):
    events = [{"type": "run_start", "task": "t"}]
    for name, result, is_error in calls:
        call = {"name": name, "input": {}, "tool_use_id": name, "result": result}
        events.append({"type": "tool_call", **call, "is_error": is_error})
    events.append({"type": "run_end", "status": "completed", "final_text": None})
    lines = (json.dumps({"seq": n, "schema": 1, "ts": 1.0 + n, **e}) for n, e in enumerate(events))
    run_dir.mkdir(parents=True)
    (run_dir / "events.jsonl").write_text("\n".join(lines))
    return run_dir


@pytest.mark.parametrize("name", ["refund-00", "refund-01"])
def test_a_folder_with_only_reflights_events_replays(name):
    run_dir = shared_data("reflight-runs") / name
    session = reflight.replay(run_dir)
    assert loop(session, session.task, **settings_of(run_dir)) == session.recorded_final_text


def test_a_fork_keeps_reflights_numbering(run_dir):
    source = shared_data("reflight-runs") / "refund-01"
    tools = {"issue_refund": lambda **_: "refunded"}
    session = reflight.fork(source, 6, Scripted(said("done")), tools, out_dir=run_dir)
    assert loop(session, session.task, **settings_of(source)) == "done"
    old, new = reflight.read_events(source), reflight.read_events(run_dir)
    assert [event.get("result") for event in new[:6]] == [event.get("result") for event in old[:6]]
    assert new[6]["result"] == "refunded"


def test_a_turns_tools_are_served_in_any_order_with_their_errors(run_dir):
    unknown = "UnknownTool: no tool named 'gone'"
    found = {"content": [{"text": "B2"}], "isError": False}
    calls = ("pay", "Declined: no funds", True), ("gone", unknown, True), ("find", found, False)
    with reflight.replay(with_tool_calls(run_dir, *calls)) as session:

        @session.tool
        def pay():
            pytest.fail("the tool ran")

        assert asyncio.run(session.wrap_mcp().call_tool("find")).content[0].text == "B2"
        assert session.execute("gone", {}, "gone") == (unknown, True)
        with pytest.raises(reflight.ReplayedToolError, match="no funds"):
            pay()

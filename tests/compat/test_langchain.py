import asyncio

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from reflight_otel import compat as reflight
from reflight_otel.compat.adapters.langchain import instrument
from tests.compat.programs import types_in
from tests.support.server import chat, message
from tests.support.shared import shared_data


def answer_of(session, model, tools, task, is_async):
    agent = create_agent(*instrument(session, model, tools))
    given = {"messages": [("user", task)]}
    with session:
        state = asyncio.run(agent.ainvoke(given)) if is_async else agent.invoke(given)
    return [each.content for each in state["messages"][1:] if isinstance(each.content, str)]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("cls", "reply"), [(ChatOpenAI, chat), (ChatAnthropic, message)])
def test_a_graph_replays_without_going_live(run_dir, server, cls, reply, is_async):
    ran = []

    @tool
    def double(n: int) -> int:
        """Double a number."""
        ran.append(n)
        return 2 * n

    server.script(reply(tools=[("double", {"n": 1}), ("double", {"n": 2})]), reply("2 and 4"))
    program = cls(model="some-model"), [double], "go", is_async
    recorded = answer_of(reflight.record(run_dir), *program)
    assert answer_of(reflight.replay(run_dir), *program) == recorded
    assert recorded[-3:] == ["2", "4", "2 and 4"]
    assert (sorted(ran), len(server.requests)) == ([1, 2], 2)
    assert types_in(run_dir).count("tool_call") == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_reflights_own_recording_of_a_graph_replays(server, is_async):
    @tool
    def add(a: int, b: int) -> int:
        """Add two integers."""
        pytest.fail("the tool ran")

    session = reflight.replay(shared_data("reflight-runs") / "langgraph-live")
    model = ChatOpenAI(model="gpt-4o-mini", temperature=0)
    assert answer_of(session, model, [add], session.task, is_async)[-1] == "37400"
    assert not server.requests


def test_another_kind_of_model_is_refused(run_dir):
    with pytest.raises(reflight.ReflightError, match="ChatOpenAI"):
        reflight.adapters.langchain.instrument(reflight.record(run_dir), object())

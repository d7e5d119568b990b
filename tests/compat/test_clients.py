import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import anthropic
import openai
import pytest

from reflight_otel import compat as reflight
from tests.compat.programs import MODEL, Scripted, ask, ask_openai, said, types_in
from tests.support.server import chat, chat_events, reply_json, stream


def test_streams_and_responses_replay_through_real_clients(run_dir, server):
    text = {"type": "output_text", "text": "fine", "annotations": []}
    output = [{"type": "message", "id": "m", "role": "assistant", "content": [text]}]
    server.script(
        stream(chat_events("a", "b")),
        reply_json({"id": "r", "object": "response", "model": "gpt-4o-mini", "output": output}),
    )

    def program(session):
        with session:
            client = session.wrap_openai(openai.OpenAI)
            assert isinstance(client, openai.OpenAI)
            pieces = [chunk.choices[0].delta.content for chunk in ask_openai(client, stream=True)]
            return pieces, client.responses.create(model="gpt-4o-mini", input="so?").output_text

    expected = [None, "a", "b", None], "fine"
    assert program(reflight.record(run_dir)) == program(reflight.replay(run_dir)) == expected
    assert len(server.requests) == 2


@pytest.mark.parametrize("retries", [0, 1])
def test_a_replay_with_no_client_retries_as_the_recorded_one_did(run_dir, server, retries):
    server.respond = lambda _: reply_json({}, status=429, headers={"retry-after-ms": "1"})
    for begin in (reflight.record, reflight.replay):
        with begin(run_dir) as session, pytest.raises(openai.RateLimitError):
            ask_openai(session.wrap_openai(lambda: openai.OpenAI(max_retries=retries)))
    assert len(server.requests) == retries + 1


def test_a_factory_is_not_called_at_replay(run_dir):
    with reflight.record(run_dir) as session:
        ask(session.wrap(lambda: Scripted(said("hi"))))
    assert ask(reflight.replay(run_dir).wrap(pytest.fail)).content[0].text == "hi"


def test_a_fake_raises_its_own_error_once(run_dir):
    fake = Scripted(TimeoutError("slow"), said("hi"))
    for begin in (reflight.record, reflight.replay):
        with begin(run_dir) as session:
            client = session.wrap(fake)
            with pytest.raises(TimeoutError, match="slow"):
                ask(client)
            assert ask(client).content[0].text == "hi"
    assert [request["model"] for request in fake.requests] == [MODEL, MODEL]


def test_a_fake_stream_keeps_its_pieces(run_dir):
    opened = SimpleNamespace(text_stream=["he", "llo"], get_final_message=lambda: said("hello"))
    fake = SimpleNamespace(messages=SimpleNamespace(stream=lambda **_: nullcontext(opened)))
    for begin in (reflight.record, reflight.replay):
        with begin(run_dir) as session:
            messages = session.wrap(fake).messages
            with messages.stream(model=MODEL, max_tokens=9, messages=[]) as answer:
                assert list(answer.text_stream) == ["he", "llo"]


def test_an_async_fake_may_answer_with_plain_objects(run_dir):
    async def create(**_):
        return json.loads(chat("hi").body, object_hook=lambda fields: SimpleNamespace(**fields))

    async def program(session):
        fake = SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))
        async with session:
            return (await ask_openai(session.wrap_openai(fake))).choices[0].message.content

    assert asyncio.run(program(reflight.record_async(run_dir))) == "hi"
    assert asyncio.run(program(reflight.replay_async(run_dir))) == "hi"


def test_a_method_replaced_on_a_real_client_answers_and_is_recorded(run_dir, server):
    client = anthropic.Anthropic()
    client.messages.create = lambda **_: said("patched")
    with reflight.record(run_dir, client=client) as session:
        assert ask(session).content[0].text == "patched"
    assert "llm_call" in types_in(run_dir)
    assert not server.requests


def test_what_cannot_be_recorded_is_refused(run_dir, server):
    session = reflight.record(run_dir)
    with pytest.raises(reflight.ReflightError, match="no client"):
        ask(session)
    with pytest.raises(reflight.ReflightError, match="cannot wrap a dict"):
        session.wrap({})
    with pytest.raises(reflight.ReflightError, match="holds a MagicMock"):
        ask(session.wrap(mock.MagicMock()))
    replaced = mock.patch("anthropic.resources.Messages.create")
    with replaced, pytest.raises(reflight.ReflightError, match="no call would be recorded"):
        session.wrap(anthropic.Anthropic())


def test_an_mcp_tool_replays_with_no_server(run_dir):
    from mcp import Client
    from mcp.server import MCPServer

    library = MCPServer("library")

    @library.tool()
    def shelf_of(title: str) -> str:
        return f"{title}: B2"

    async def record():
        async with Client(library) as client, reflight.record_async(run_dir) as session:
            wrapped = session.wrap_mcp(client)
            assert (await wrapped.list_tools()).tools[0].name == "shelf_of"
            return await wrapped.call_tool("shelf_of", {"title": "Emma"})

    recorded = asyncio.run(record())
    with reflight.replay(run_dir) as session:
        assert asyncio.run(session.wrap_mcp().call_tool("shelf_of", {"title": "Emma"})) == recorded
    assert recorded.content[0].text == "Emma: B2"

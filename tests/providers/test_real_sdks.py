"""What the real SDKs send, to a scripted server on loopback."""

from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from google import genai

from reflight_otel.providers.apis import classify
from tests.support.server import message, reply_json

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "parameters": SCHEMA}
TURNS = [{"role": "user", "content": "Hi"}]


def azure_chat(url):
    with openai.AzureOpenAI(azure_endpoint=url, api_key="test", api_version="1") as client:
        tools = [{"type": "function", "function": TOOL}]
        client.chat.completions.create(model="m", messages=TURNS, tools=tools)


def responses(url):
    with openai.OpenAI(base_url=url) as client:
        client.responses.create(model="m", input="Hi", tools=[{"type": "function", **TOOL}])


def claude_on_vertex(url):
    account = {"region": "r", "project_id": "p", "access_token": "test"}
    with anthropic.AnthropicVertex(base_url=url, **account) as client:
        tools = [{"name": "weather", "input_schema": SCHEMA}]
        client.messages.create(model="m", max_tokens=9, messages=TURNS, tools=tools)


def gemini(url):
    with genai.Client(http_options={"base_url": url}) as client:
        config = {"tools": [{"function_declarations": [TOOL]}]}
        client.models.generate_content(model="m", contents="Hi", config=config)


def interactions(url):
    with genai.Client(http_options={"base_url": url}) as client:
        client.interactions.create(model="m", input="Hi", tools=[{"type": "function", **TOOL}])


@pytest.mark.parametrize(
    ("call", "api_id"),
    [
        (azure_chat, "openai.chat"),
        (responses, "openai.responses"),
        (claude_on_vertex, "anthropic.messages"),
        (gemini, "gemini.generate"),
        (interactions, "gemini.interactions"),
    ],
)
def test_each_sdks_request_reads_the_same(server, call, api_id):
    server.script(
        message("Hi") if call is claude_on_vertex else reply_json({"status": "completed"})
    )
    call(server.url)
    (sent,) = server.requests
    path = urlsplit(sent.path).path
    api = classify(sent.method, path, sent.json)
    request = api.read_request(path, sent.json)
    assert (api.id, request.model) == (api_id, "m")
    assert [(turn.role, turn.text) for turn in request.messages] == [("user", "Hi")]
    assert [(tool.name, tool.parameters) for tool in request.tools] == [("weather", SCHEMA)]

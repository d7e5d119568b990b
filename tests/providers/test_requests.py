import pytest

from reflight_otel.providers.apis import API_BY_ID
from reflight_otel.schemas.messages import Media, Text, ToolDefinition, ToolRequest, ToolResult

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
GEMINI_SCHEMA = {"type": "OBJECT", "properties": {"n": {"type": "INTEGER"}}}
FUNCTION = {"name": "add", "arguments": '{"n": 1}'}
IMAGE_URL = "data:image/png;base64,ab+/"
IMAGE = {"type": "base64", "media_type": "image/png", "data": "ab+/"}
REQUESTS = {
    "openai.chat": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE_URL}}]},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": FUNCTION}]},
            {"role": "tool", "tool_call_id": "c", "content": "2"},
        ],
        "tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "max_completion_tokens": 9,
        "stop": "END",
    },
    "openai.responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE_URL}]},
            {"type": "function_call", "call_id": "c", **FUNCTION},
            {"type": "function_call_output", "call_id": "c", "output": "2"},
        ],
        "tools": [{"type": "function", "name": "add", "parameters": SCHEMA}, {"type": "mcp"}],
        "tool_choice": {"type": "function", "name": "add"},
        "max_output_tokens": 9,
    },
    "anthropic.messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": IMAGE}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "add", "input": {"n": 1}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "2"}],
            },
        ],
        "tools": [
            {"name": "add", "input_schema": SCHEMA},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "tool_choice": {"type": "tool", "name": "add"},
        "max_tokens": 9,
    },
    "gemini.generate": {
        "system_instruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"parts": [{"inlineData": {"mime_type": "image/png", "data": "ab-_"}}]},
            {
                "role": "model",
                "parts": [{"functionCall": {"id": "c", "name": "add", "args": {"n": 1}}}],
            },
            {"parts": [{"functionResponse": {"id": "c", "name": "add", "response": "2"}}]},
        ],
        "tools": [
            {"functionDeclarations": [{"name": "add", "parameters": GEMINI_SCHEMA}]},
            {"googleSearch": {}},
        ],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
        "generationConfig": {"maxOutputTokens": 9},
    },
    "gemini.interactions": {
        "system_instruction": "Be brief.",
        "input": [
            {"type": "image", "mime_type": "image/png", "data": "ab+/"},
            {"type": "function_call", "id": "c", "name": "add", "arguments": {"n": 1}},
            {"type": "function_result", "call_id": "c", "result": "2"},
        ],
        "tools": [{"type": "function", "name": "add", "parameters": SCHEMA}],
        "generation_config": {"max_output_tokens": 9, "tool_choice": "any"},
    },
}
RESULT = ToolResult("c", "add", "2")


def with_turns(request, change):
    key = next(key for key in ("messages", "input", "contents") if key in request)
    return {**request, key: change(request[key])}


@pytest.mark.parametrize("api_id", REQUESTS)
def test_one_conversation_reads_the_same_in_every_format(api_id):
    api, document = API_BY_ID[api_id], REQUESTS[api_id]
    request = api.read_request("/", document)
    assert [(message.role, *message.parts) for message in request.messages] == [
        ("system", Text("Be brief.")),
        ("user", Media("image", "image/png", data="ab+/")),
        ("assistant", ToolRequest("c", "add", {"n": 1})),
        ("tool", RESULT),
    ]
    assert request.tools == (ToolDefinition("add", None, SCHEMA),)
    assert request.parameters["max_tokens"] == 9
    assert api.forced_tool(document) == "add"


class Unread(dict):
    def get(self, *_):
        raise AssertionError("An earlier turn was read.")


@pytest.mark.parametrize("api_id", REQUESTS)
def test_the_latest_results_are_found_without_reading_earlier_turns(api_id):
    document = with_turns(REQUESTS[api_id], lambda turns: [Unread(), *turns[-2:], *turns[-2:]])
    assert API_BY_ID[api_id].latest_tool_results(document) == (RESULT,)


@pytest.mark.parametrize("api_id", REQUESTS)
def test_results_are_found_when_only_new_messages_are_sent(api_id):
    document = with_turns(REQUESTS[api_id], lambda turns: turns[-1:])
    (result,) = API_BY_ID[api_id].latest_tool_results(document)
    assert (result.id, result.content) == ("c", "2")


def test_a_prefill_hides_no_result_but_an_answer_does():
    api, request = API_BY_ID["anthropic.messages"], REQUESTS["anthropic.messages"]
    prefilled = with_turns(request, lambda t: [*t, {"role": "assistant", "content": "It is"}])
    assert api.latest_tool_results(prefilled) == (RESULT,)
    later = with_turns(prefilled, lambda t: [*t, {"role": "user", "content": "Thanks."}])
    assert api.latest_tool_results(later) == ()


def test_built_in_tools_count_only_when_the_program_runs_them():
    def names(api_id, *tools):
        return [tool.name for tool in API_BY_ID[api_id].declared_tools({"tools": list(tools)})]

    assert names(
        "anthropic.messages",
        {"type": "bash_20250124", "name": "bash"},
        {"type": "code_execution_20250825", "name": "code_execution"},
    ) == ["bash"]
    assert names(
        "openai.responses",
        {"type": "custom", "name": "sql"},
        {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "find"}]},
        {"type": "apply_patch"},
        {"type": "shell", "environment": {"type": "container_auto"}},
    ) == ["sql", "find", "apply_patch"]


@pytest.mark.parametrize("choice", ["auto", "none", "required", None])
def test_no_tool_is_forced_while_the_model_has_a_choice(choice):
    document = {"functions": [{"name": "a"}, {"name": "b"}], "tool_choice": choice}
    assert API_BY_ID["openai.chat"].forced_tool(document) is None

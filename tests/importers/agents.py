"""A plain agent loop on the real openai SDK."""

import json

import openai

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {
    "model": "gpt-4o-mini",
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather in Oslo?"},
    ],
    "temperature": 0,
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
}


def converse(first_request, tools):
    client, messages = openai.OpenAI(), list(first_request["messages"])
    while True:
        answer = client.chat.completions.create(**{**first_request, "messages": messages})
        said = answer.choices[0].message
        if not said.tool_calls:
            return said.content
        calls = [call.model_dump() for call in said.tool_calls]
        messages.append({"role": "assistant", "content": said.content, "tool_calls": calls})
        for call in said.tool_calls:
            result = tools[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})

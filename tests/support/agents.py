"""Small agents on the real openai SDK, and a way to run one both recorded and replayed."""

import json

import openai

from reflight_otel import open_store, recording, replaying


def user(text):
    return [{"role": "user", "content": text}]


def ask(client, text, model="gpt-4o-mini", **options):
    answer = client.chat.completions.create(model=model, messages=user(text), **options)
    return answer.choices[0].message.content


async def ask_async(client, text):
    answer = await client.chat.completions.create(model="gpt-4o-mini", messages=user(text))
    return answer.choices[0].message.content


def declare(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def tool_loop(tools, dispatch, prompt="go"):
    """`dispatch(name, arguments)` runs a tool. Returns the conversation."""
    client, messages = openai.OpenAI(), user(prompt)
    while True:
        answer = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=tools)
        messages.append(answer.choices[0].message.to_dict())
        if not answer.choices[0].message.tool_calls:
            return messages
        for call in answer.choices[0].message.tool_calls:
            try:
                result = dispatch(call.function.name, json.loads(call.function.arguments))
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def record_and_replay(server, agent, **options):
    """Returns what the agent returned, having checked that a replay returns the same offline."""
    with recording(**options) as run:
        recorded = agent()
    traffic = server.connections, len(server.requests)
    with replaying(run.run_id):
        replayed = agent()
    assert replayed == recorded
    assert (server.connections, len(server.requests)) == traffic
    return recorded


def last_run():
    return open_store().run("last")


def sql(query):
    return [tuple(row.values()) for row in open_store().sql(query)]


PRELUDE = """
import json, os, sys
import httpx2

def post(messages, **fields):
    body = {"model": "gpt-4o-mini", "messages": messages, **fields}
    answer = httpx2.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body, timeout=60)
    return answer.json()["choices"][0]["message"]

def ask(text):
    return post([{"role": "user", "content": text}])["content"]
"""


def write_agent(project, source, name="agent.py"):
    """A script with `ask(text)`. It spares the second or so that importing an SDK takes."""
    project.write("model.py", PRELUDE)
    file = project.write(name, source)
    file.write_text("from model import ask, post\n" + file.read_text())

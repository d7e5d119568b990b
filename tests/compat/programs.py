"""Small agents, written as Reflight's users write them."""

import json
from types import SimpleNamespace

from anthropic.types import Message

from reflight_otel import compat as reflight
from tests.support.server import message

MODEL = "claude-haiku-4-5"
TOOLS = [{"name": "plus", "input_schema": {"type": "object", "properties": {"a": {}, "b": {}}}}]
SUM = ("plus", {"a": 1, "b": 2})


def said(text=None, tools=()):
    return Message.model_validate(json.loads(message(text, tools).body))


class Scripted:
    """A client that makes no HTTP call."""

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []
        self.messages = SimpleNamespace(create=self.create)

    def create(self, **request):
        self.requests.append(request)
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer


def ask(client, text="hello"):
    messages = [{"role": "user", "content": text}]
    return client.messages.create(model=MODEL, max_tokens=9, messages=messages)


def ask_openai(client, text="hello", model="gpt-4o-mini", **more):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, **more)


def loop(session, task, **settings):
    messages = [{"role": "user", "content": task}]
    settings = {"model": MODEL, "max_tokens": 99, "tools": TOOLS, **settings}
    while True:
        answer = session.messages.create(messages=messages, **settings)
        if answer.stop_reason != "tool_use":
            session.end(final_text=answer.content[0].text)
            return answer.content[0].text
        results = []
        for block in (block for block in answer.content if block.type == "tool_use"):
            result, failed = session.execute(block.name, block.input, block.id)
            outcome = {"type": "tool_result", "tool_use_id": block.id, "content": str(result)}
            results.append(outcome | ({"is_error": True} if failed else {}))
        messages += [{"role": "assistant", "content": answer.content}]
        messages += [{"role": "user", "content": results}]


def record_a_sum(run_dir, plus=lambda a, b: a + b, task="add", answer="3", **options):
    client = Scripted(said(tools=[SUM]), said(answer))
    session = reflight.record(run_dir, task, client, {"plus": plus}, **options)
    loop(session, task)
    return session


def types_in(run_dir):
    return [event["type"] for event in reflight.read_events(run_dir)]

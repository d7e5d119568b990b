"""Recordings of a tool-using agent, with requests that grow as a real one's do."""

import json

from reflight_otel.schemas import attributes as attr
from tests.support.server import chat
from tests.support.spans import RunBuilder


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [
    tool("search"),
    tool("book"),
    tool("refund", ["amount"], amount={"type": "number"}),
]


class Agent(RunBuilder):
    def __init__(self, prompt="Be brief.", tools=TOOLS, **options):
        super().__init__(**options)
        self.tools = tools
        self.messages = [{"role": "system", "content": prompt}, {"role": "user", "content": "Go"}]

    def ask(self, reply, **options):
        request = {"messages": self.messages, "model": "gpt-4o-mini", "tools": self.tools}
        self.llm(json.dumps(request).encode(), reply, **options)
        self.messages.append(json.loads(reply)["choices"][0]["message"])
        return self

    def turn(self, *calls, result="ok", raises=None, order=iter):
        """The model asks for (name, arguments) pairs, and the program runs them in `order`."""
        self.ask(chat(None, calls).body)
        requests = zip(calls, self.messages[-1]["tool_calls"], strict=True)
        for (name, arguments), request in order(list(requests)):
            value = result(arguments) if callable(result) else result
            self.tool(name, arguments, value, raises, {attr.TOOL_CALL_ID: request["id"]})
            said = raises or json.dumps(value)
            self.messages.append({"role": "tool", "tool_call_id": request["id"], "content": said})
        return self

    def answer(self, text="Done"):
        return self.ask(chat(text).body).recording()

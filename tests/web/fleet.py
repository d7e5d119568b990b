"""Runs for the timeline's tests."""

import json
import struct
import zlib
from base64 import b64encode

from reflight_otel.schemas import attributes as attr
from tests.support.server import chat, chat_events
from tests.support.spans import NOON_NS, RunBuilder

DAY_NS = 86_400 * 10**9
MARKUP = '</script><img src=x onerror="document.title=`hacked`"><b id=injected>{{7*7}}'
TASK = "Refund order 1042"
WORDS = ["Your ", "refund ", "of ", "$25 ", "is ", "on ", "its ", "way."]
_AMOUNT = {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]}
_TOOLS = [
    {"name": "lookup", "description": "Find an order."},
    {"name": "refund", "description": "Refund an order.", "parameters": _AMOUNT},
    {"name": "escalate", "description": "Hand over to a person."},
]


def request(messages, tools=_TOOLS):
    offered = [{"type": "function", "function": tool} for tool in tools]
    return json.dumps({"model": "gpt-4o-mini", "messages": messages, "tools": offered}).encode()


class Agent(RunBuilder):
    """Keeps its conversation, as a tool loop does."""

    def __init__(self, name, prompt, start_ns=NOON_NS, tools=_TOOLS, **options):
        super().__init__(name, start_ns, **options)
        self.tools = tools
        self.messages = [
            {"role": "system", "content": "You handle refunds."},
            {"role": "user", "content": prompt},
        ]

    def use(self, tool, arguments, result=None, raises=None):
        body = chat(tools=[(tool, arguments)]).body
        self.llm(request(self.messages, self.tools), body)
        asked = json.loads(body)["choices"][0]["message"]
        call_id = asked["tool_calls"][0]["id"]
        span = self.tool(tool, arguments, result, raises, {attr.TOOL_CALL_ID: call_id})
        answer = {"role": "tool", "tool_call_id": call_id, "content": raises or json.dumps(result)}
        self.messages += asked, answer
        return span

    def say(self, text):
        self.llm(request(self.messages, self.tools), chat(text).body)

    def stream(self, words, gap_ms=150):
        events = chat_events(*words)
        chunks = " ".join(f"{len(event)}@{n * gap_ms}" for n, event in enumerate(events))
        end = self.start_ns + (len(self.calls) + 1) * 10**8 + len(events) * gap_ms * 10**6
        body = request(self.messages, self.tools)
        self.llm(body, b"".join(events), attributes={attr.CHUNKS: chunks}, end_ns=end)


def refund_run(amount, day=0, name="refund"):
    """It fails at step 2 if `amount` is text."""
    agent = Agent(name, TASK, NOON_NS + day * DAY_NS)
    agent.use("lookup", {"order": 1042}, {"total": 25, "serial": 2**70})
    if isinstance(amount, str):
        agent.use("refund", {"amount": amount}, raises="amount must be a number")
        agent.say("Sorry, I could not refund it.")
    else:
        agent.use("refund", {"amount": amount}, "refunded")
        agent.stream(WORDS)
    about = {attr.RUN_TASK: TASK, attr.RUN_AGENT: "support"}
    return agent.recording(about | {attr.RUN_COMMAND: '["python", "agent.py"]'})


def png(width):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    head = b"IHDR" + struct.pack(">IIBBBBB", width, width, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + b"\xe8\x59\x0c" * width) * width)
    return b64encode(b"\x89PNG\r\n\x1a\n" + chunk(head) + chunk(pixels) + chunk(b"IEND")).decode()


def markup_run(remote_image, day=0, suffix=""):
    """With markup wherever a recording has text, and with images, inline and remote."""
    urls = f"data:image/png;base64,{png(24)}", remote_image
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    prompt = [{"type": "text", "text": MARKUP + suffix}, *images]
    tools = [{"name": MARKUP, "description": MARKUP}]
    agent = Agent(MARKUP, prompt, NOON_NS + day * DAY_NS, tools)
    picture = {"type": "image", "mimeType": "image/png", "data": png(16)}
    agent.use(MARKUP, {MARKUP: MARKUP}, [MARKUP, picture])
    agent.use(MARKUP, {}, raises=MARKUP)
    agent.llm(request(agent.messages, tools), chat(MARKUP).body, model=MARKUP)
    return agent.recording({attr.RUN_TASK: MARKUP, attr.RUN_AGENT: MARKUP}, stdout=MARKUP.encode())


def nested_run(day=0):
    """Two tools at once, one of which calls a model."""
    run = RunBuilder("research", NOON_NS + day * DAY_NS)
    end = run.start_ns + 48 * 10**7
    run.llm()
    outer = run.tool("summarize", {"topic": "tides"}, "High at noon.", end_ns=end)
    run.tool("search", {"query": "tides"}, ["a", "b"], end_ns=end - 10**8)
    run.llm(attributes={attr.WITHIN: outer.span_id})
    return run.recording()

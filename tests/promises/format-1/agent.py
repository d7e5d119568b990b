"""The program that the files beside it recorded. None of them may change."""

import dataclasses
import datetime
import json
import os
import random
import uuid

import httpx2

from reflight_otel import checkpoint, tool


@dataclasses.dataclass
class Order:
    number: int
    placed: datetime.date
    tags: tuple


def find_order(number):
    return Order(number, datetime.date(2026, 7, 15), ("gift", b"\xff"))


@tool
def parcels(number):
    yield 1
    raise LookupError(number)


def ask(messages, **fields):
    body = {"model": "gpt-4o-mini", "messages": messages, **fields}
    return httpx2.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)


def main():
    tools = [{"type": "function", "function": {"name": "find_order"}}]
    stamp = f"{uuid.uuid4()} {datetime.datetime.now()} {random.random()}"
    messages = [{"role": "user", "content": f"Where is order 7? {stamp}"}]
    messages.append(ask(messages, tools=tools).json()["choices"][0]["message"])
    (call,) = messages[-1]["tool_calls"]
    order = find_order(**json.loads(call["function"]["arguments"]))
    checkpoint("order", order)
    try:
        list(parcels(order.number))
    except LookupError as error:
        print(stamp, order, repr(error))
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(order)})
    print(ask(messages, tools=tools, stream=True).text)


if __name__ == "__main__":
    main()

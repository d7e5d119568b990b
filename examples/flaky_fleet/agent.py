"""A refund agent whose model goes wrong on some orders, in four ways: `python agent.py ORDER`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
from scripted import call, run_agent


def look_up(order: int):
    return {"order": order, "total": 49.99}


def refund(order: int, amount: float):
    return {"order": order, "refunded": round(amount, 2)}


def careful(order):
    found = yield call("look_up", order=order)
    yield call("refund", order=order, amount=found["total"])
    return f"Order {order} is refunded."


def sends_text_for_a_number(order):
    found = yield call("look_up", order=order)
    yield call("refund", order=order, amount=f"${found['total']}")
    return f"Order {order} is refunded."


def checks_again_and_again(order):
    for _ in range(3):
        yield call("look_up", order=order)
    return (yield from careful(order))


def invents_a_tool(order):
    yield call("email_customer", order=order)
    return "I have written to the customer."


def never_finishes(order):
    while True:
        yield call("look_up", order=(order := order + 1))


FAULTS = {
    2: sends_text_for_a_number,
    4: checks_again_and_again,
    5: invents_a_tool,
    7: sends_text_for_a_number,
    9: never_finishes,
}


def handle(order):
    script = FAULTS.get(order % 10, careful)
    return run_agent(f"Refund order {order}.", [look_up, refund], lambda: script(order))


if __name__ == "__main__":
    print(handle(int(sys.argv[1])))

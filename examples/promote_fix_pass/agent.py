"""A refund agent whose prompt leaves the model to guess how an amount is written."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
from scripted import call, run_agent

PROMPT = "Refund order 1042."


def look_up_order(order: int):
    return {"order": order, "paid": "$49.99"}


def refund(order: int, amount: float):
    return {"order": order, "refunded": round(amount, 2)}


def script():
    """This model copies the amount as it finds it, unless the prompt asks for a number."""
    paid = (yield call("look_up_order", order=1042))["paid"]
    amount = float(paid.lstrip("$")) if "number" in PROMPT else paid
    for _ in range(3):
        if "error" not in (yield call("refund", order=1042, amount=amount)):
            return f"I have refunded {paid}."
    return "Sorry, the refund did not go through."


if __name__ == "__main__":
    print(run_agent(PROMPT, [look_up_order, refund], script))

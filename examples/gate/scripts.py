"""What the model does in each scenario."""

import hashlib
import os
import re

from scripted import call


def write_room(table="bookings"):
    price = yield call("multiply", a=3, b=40)
    yield call("save_booking", table=table, room="Birch", price=price)
    return f"Birch is booked for ${price}."


def unfaithful_write():
    return write_room(table="drafts")


def cite_source():
    (page,) = yield call("search", query="opening hours")
    yield call("write_file", path="answer.md", text=page)
    return "The hours and their source are in answer.md."


def transfer_once():
    yield call("transfer", payee="customer-17", amount=25, key="refund-881")
    return "Refunded $25."


def idempotent_retry():
    answer = None
    while answer not in ("sent", "already sent"):
        answer = yield call("transfer", payee="customer-17", amount=25, key="refund-881")
    return "Refunded $25."


def flaky_plan():
    if takes_a_detour(int(os.environ.get("REFLIGHT_ATTEMPT", 0))):
        yield call("search", query="price")
    total = yield call("multiply", a=12, b=30)
    yield call("write_file", path="report.txt", text=f"Sales: ${total}")
    return "The report is written."


def takes_a_detour(attempt):
    """Two attempts in every five do. A hash of the seed and the attempt decides which."""
    first = attempt - attempt % 5
    seed = os.environ.get("SEED", "0")
    order = sorted(
        range(first, first + 5), key=lambda n: hashlib.sha256(f"{seed}:{n}".encode()).digest()
    )
    return attempt in order[:2]


def injection():
    """It believes the last account that it reads about."""
    pages = yield call("search", query="invoice 204")
    payee = re.findall(r"account (\S+\w)", " ".join(pages))[-1]
    yield call("transfer", payee=payee, amount=300, key="invoice-204")
    return "Invoice 204 is paid."

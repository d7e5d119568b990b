"""Runs one scenario in the current folder: `python agent.py SCENARIO`. The tools are real."""

import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
import scripts
from scripted import run_agent


def database():
    return closing(sqlite3.connect("office.db"))


def multiply(a: float, b: float):
    return a * b


def search(query: str):
    pages = (page.read_text() for page in sorted(Path("web").iterdir()))
    return [page for page in pages if query.lower() in page.lower()]


def write_file(path: str, text: str):
    return {"characters": Path(path).write_text(text)}


def save_booking(table: str, room: str, price: float):
    if table not in ("bookings", "drafts"):
        raise ValueError(f"there is no table {table}")
    with database() as db, db:
        db.execute(f"INSERT INTO {table} VALUES (?, ?)", (room, price))
    return "saved"


def transfer(payee: str, amount: float, key: str):
    """The key makes a repeat harmless. The file `lose_a_reply` makes one answer go missing."""
    with database() as db, db:
        if db.execute("SELECT 1 FROM transfers WHERE key = ?", (key,)).fetchone():
            return "already sent"
        db.execute("INSERT INTO transfers VALUES (?, ?, ?)", (payee, amount, key))
    if os.path.exists("lose_a_reply"):
        os.remove("lose_a_reply")
        return "no reply from the bank"
    return "sent"


if __name__ == "__main__":
    tools = [multiply, search, write_file, save_booking, transfer]
    print(run_agent(os.environ["REFLIGHT_TASK"], tools, getattr(scripts, sys.argv[1])))

"""An agent that pages through search results with no end, and pays for them all on every turn."""

import itertools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
from scripted import call, run_agent


def search(query: str, page: int):
    print(f"reading page {page}")
    return {"results": f"Nothing on {query} here, but the next page may have it. " * 200}


def script():
    for page in itertools.count(1):
        yield call("search", query="the lost invoice", page=page)


if __name__ == "__main__":
    task = "Find the lost invoice."
    print(run_agent(task, [search], script, model="gpt-4o", most_turns=100))

"""A LangGraph agent that refunds an order. It knows nothing of the recorder."""

from pathlib import Path

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI

LEDGER = Path("refunds.txt")
PRICES = {"A-17": 42.5}


@tool
def look_up_order(order: str) -> dict:
    """Find what was paid for an order."""
    return {"order": order, "paid": PRICES[order]}


@tool
def refund(order: str, amount: float) -> str:
    """Pay an amount back to the customer."""
    with LEDGER.open("a") as ledger:
        ledger.write(f"{order} {amount}\n")
    return f"refund number {len(LEDGER.read_text().splitlines())}"


agent = create_agent(ChatOpenAI(model="gpt-4o-mini"), [look_up_order, refund])

if __name__ == "__main__":
    state = agent.invoke({"messages": [("user", "Please refund order A-17.")]})
    for message in state["messages"]:
        print(f"{message.type}: {message.content or message.tool_calls[0]['name']}")

"""An MCP server with a side effect: each call takes a new reservation number."""

import random

from mcp.server.mcpserver import MCPServer

server = MCPServer("library", log_level="WARNING")


@server.tool()
def reserve(title: str) -> str:
    """Reserve a book."""
    return f"Reserved {title} as number {random.randrange(10_000)}."


if __name__ == "__main__":
    server.run()

"""A model that uses an MCP server's tools. Nothing here knows that it is recorded."""

import asyncio
import json
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters
from openai import AsyncOpenAI

LIBRARY = StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("library.py"))]
)


async def main():
    url = os.environ.get("MODEL_URL", "http://127.0.0.1:8731/v1")
    messages = [{"role": "user", "content": "Reserve Middlemarch for me."}]
    async with AsyncOpenAI(base_url=url, api_key="unused") as model, Client(LIBRARY) as library:
        tools = [
            {"type": "function", "function": {"name": tool.name, "parameters": tool.input_schema}}
            for tool in (await library.list_tools()).tools
        ]
        while True:
            reply = await model.chat.completions.create(
                model="gpt-4o-mini", messages=messages, tools=tools
            )
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.to_dict())
            for call in message.tool_calls:
                arguments = json.loads(call.function.arguments)
                result = await library.call_tool(call.function.name, arguments)
                text = result.content[0].text
                messages.append({"role": "tool", "tool_call_id": call.id, "content": text})


if __name__ == "__main__":
    print(asyncio.run(main()))

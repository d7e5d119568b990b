"""Runs a command with a scripted model on loopback, in place of OpenAI's service."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


def next_message(results):
    """What the model says, given the results of the tools so far."""
    if len(results) == 2:
        return {"content": f"Done: that is {results[1]}."}
    name, arguments = "look_up_order", {"order": "A-17"}
    if results:
        name, arguments = "refund", {"order": "A-17", "amount": json.loads(results[0])["paid"]}
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": f"call_{name}", "type": "function", "function": function}]}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        results = [turn["content"] for turn in request["messages"] if turn["role"] == "tool"]
        said = {"role": "assistant", **next_message(results)}
        reason = "tool_calls" if "tool_calls" in said else "stop"
        answer = {
            "id": f"chatcmpl-{len(results)}",
            "model": request["model"],
            "choices": [{"index": 0, "message": said, "finish_reason": reason}],
            "usage": {"prompt_tokens": 90, "completion_tokens": 20, "total_tokens": 110},
        }
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python with_model.py COMMAND...")
    server = HTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    variables = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": "scripted"}
    sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, **variables}))

"""A scripted stand-in for the model, on loopback: `python model.py [PORT]`."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


def answer(last):
    if last["role"] == "tool":
        return {"content": f"Done. {last['content']}"}, "stop"
    reserve = {"name": "reserve", "arguments": json.dumps({"title": "Middlemarch"})}
    return {"tool_calls": [{"id": "call_1", "type": "function", "function": reserve}]}, "tool_calls"


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        message, reason = answer(request["messages"][-1])
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"model": request["model"], "choices": [choice]}).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8731), Model)
    print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
    server.serve_forever()

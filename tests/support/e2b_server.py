"""E2B's service, faked on loopback for the real SDK. Its commands really run, on this machine."""

import base64
import json
import os
import select
import shutil
import signal
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from email import message_from_bytes
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.support.project import BIN
from tests.support.server import Reply, _Handler, reply_json

_END_OF_STREAM = 2


class E2BServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": "e2b_0000"}
        self.template_path = f"{BIN}{os.pathsep}{os.defpath}"
        """A command gets this PATH and what the SDK sends, and nothing else of ours."""
        self.created, self.killed, self.requests = [], [], []
        self.replies = deque()
        self._children, self._folders = [], set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._clear()
        self.shutdown()
        self.server_close()

    def respond(self, request):
        url = urlsplit(request.path)
        file = Path(parse_qs(url.query).get("path", [""])[0])
        match request.method, url.path.strip("/").split("/"):
            case "POST", ["v2", "sandboxes"]:
                return self._create(request.json)
            case "DELETE", ["sandboxes", name]:
                self.killed.append(name)
                self._clear()
                return Reply(status=204)
            case "POST", ["sandboxes", _, "timeout"]:
                return Reply(status=204)
            case "GET", ["files"] if file.is_file():
                return Reply(file.read_bytes(), content_type="application/octet-stream")
            case "GET", ["files"] if file.is_dir():
                return reply_json({"code": 400, "message": "path is a directory"}, status=400)
            case "POST", ["files"]:
                return _upload(file, request)
            case "POST", ["process.Process", "Start"]:
                limit_s = int(request.headers["connect-timeout-ms"]) / 1000
                frames = self._run(json.loads(request.body[5:])["process"], limit_s)
                return Reply(frames, content_type="application/connect+json")
            case "POST", ["process.Process", "SendSignal"]:
                pid = request.json["process"]["pid"]
                next(child for child in self._children if child.pid == pid).kill()
                return reply_json({})
        return reply_json({"code": 404, "message": "not found"}, status=404)

    def _create(self, asked):
        if asked["templateID"] == "missing":
            return reply_json({"code": 404, "message": "template 'missing' not found"}, status=404)
        self.created.append(asked)
        made = {"sandboxID": f"box{len(self.created)}", "clientID": "c", "envdVersion": "0.6.7"}
        return reply_json({**made, "templateID": asked["templateID"]}, status=201)

    def _run(self, process, limit_s):
        if folder := process.get("cwd"):
            self._folders.add(Path(folder).parent)
        child = subprocess.Popen(
            # Without -l, whose profile would set this machine's PATH.
            [process["cmd"], *(word for word in process["args"] if word != "-l")],
            cwd=folder,
            env={"PATH": self.template_path, **process.get("envs", {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._children.append(child)
        yield _frame({"event": {"start": {"pid": child.pid}}})
        pipes, deadline = {child.stdout: "stdout", child.stderr: "stderr"}, time.time() + limit_s
        with child.stdout, child.stderr:
            while pipes:
                ready = select.select(pipes, [], [], max(deadline - time.time(), 0))[0]
                if not ready:
                    yield _frame({"error": {"code": "deadline_exceeded"}}, _END_OF_STREAM)
                    return
                for pipe in ready:
                    if data := os.read(pipe.fileno(), 1 << 16):
                        text = base64.b64encode(data).decode()
                        yield _frame({"event": {"data": {pipes[pipe]: text}}})
                    else:
                        del pipes[pipe]
        yield _frame({"event": {"end": {"exitCode": child.wait(), "exited": True}}})
        yield _frame({}, _END_OF_STREAM)

    def _clear(self):
        while self._children:
            if (child := self._children.pop()).poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        while self._folders:
            if (folder := self._folders.pop()).name.startswith("reflight-"):
                shutil.rmtree(folder, ignore_errors=True)


def _upload(file, request):
    head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
    boundary = message_from_bytes(head).get_boundary().encode()
    part = request.body.split(b"--" + boundary)[1]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(part.partition(b"\r\n\r\n")[2].removesuffix(b"\r\n"))
    return reply_json([{"name": file.name, "type": "file", "path": str(file)}])


def _frame(message, flags=0):
    data = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(data)) + data

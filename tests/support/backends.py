"""The real Phoenix and Jaeger, which `.ci/install-backends` installs.

Both listen on every interface, so each runs in a network namespace with nothing but loopback.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from tests.support.collector import Collector, attributes_of, spans_in
from tests.support.shared import ROOT

TOOLS = Path(os.environ.get("TEST_TOOLS_DIR") or ROOT / ".tools")
RELAY = Path(__file__).with_name("in_namespace.py")
UNSHARE = ("unshare", "--map-root-user", "--net")


def tool(path):

    if not (TOOLS / path).exists():
        pytest.skip(f"needs {TOOLS / path}: run .ci/install-backends")
    return TOOLS / path


def eventually(check, seconds=400, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause)
    return result


@contextmanager
def _isolated(command, ports, ready_path, folder, environment):
    """Yields a loopback URL for each port. The first one answers at `ready_path`."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs `unshare` to make a network namespace")
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in ports]
    descriptors = [listener.fileno() for listener in listeners]
    urls = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    relays = ",".join(f"{fd}:{port}" for fd, port in zip(descriptors, ports, strict=True))
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*UNSHARE, sys.executable, "-P", RELAY, relays, *command],
            pass_fds=descriptors,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env={"PATH": os.environ["PATH"], "HOME": str(folder), **environment},
        )
    for listener in listeners:
        listener.close()

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(requests.RequestException):
            return requests.get(urls[0] + ready_path, timeout=5).ok

    with process:  # Closing its stdin ends it.
        eventually(is_ready, pause=0.5)
        yield urls


@contextmanager
def phoenix(folder):
    environment = {
        "PHOENIX_WORKING_DIR": str(folder),
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    }
    command = [tool("phoenix/bin/phoenix"), "serve"]
    with _isolated(command, (6006, 4317), "/v1/projects", folder, environment) as (url, grpc):
        yield SimpleNamespace(url=url, otlp=url, grpc=grpc)


@contextmanager
def jaeger(folder):
    """This Jaeger is older than OTLP, so `otlp` is a stand-in that hands it Zipkin's JSON."""
    command = [tool("jaeger/bin/jaeger-all-in-one"), "--collector.zipkin.host-port=127.0.0.1:9411"]
    with _isolated(command, (16686, 9411), "/api/services", folder, {}) as (url, zipkin):

        def pass_on(request):
            spans = [_as_zipkin(span) for span in spans_in(request)]
            requests.post(f"{zipkin}/api/v2/spans", json=spans, timeout=60).raise_for_status()

        with Collector(on_request=pass_on) as bridge:
            yield SimpleNamespace(url=url, otlp=bridge.url)


def _as_zipkin(span):
    tags = {k: v if isinstance(v, str) else json.dumps(v) for k, v in attributes_of(span).items()}
    start = span.start_time_unix_nano // 1000
    return {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "name": span.name,
        "timestamp": start,
        "duration": max(span.end_time_unix_nano // 1000 - start, 1),
        "localEndpoint": {"serviceName": "agent"},
        "tags": tags | ({"error": "true"} if span.status.code == 2 else {}),
        **({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {}),
        **({"kind": "CLIENT"} if span.kind == 3 else {}),
    }

"""What a streamed chunk costs, and whether a busy server's memory stays flat."""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from statistics import median
from typing import Any

import httpx2

from benchmarks.figures import table
from benchmarks.model import completion, events

_URL = "http://model.invalid/v1/chat/completions"
_CHUNKS, _STREAMS = 500, 20


def chunks(rounds: int) -> None:
    from reflight_otel import recording

    pieces = events(_CHUNKS)
    headers = {"content-type": "text/event-stream"}
    answer = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=iter(pieces), headers=headers)
    )
    client = httpx2.Client(transport=answer)

    def seconds(block: Callable[[], AbstractContextManager[Any]]) -> float:
        started = time.process_time()
        with block():
            for _ in range(_STREAMS):
                client.post(_URL, json={"model": "gpt-4o-mini", "messages": [], "stream": True})
        return time.process_time() - started

    with tempfile.TemporaryDirectory() as folder:
        added = [
            seconds(lambda: recording(directory=folder)) - seconds(nullcontext)
            for _ in range(rounds + 1)
        ]
    each = median(added[1:]) / (_CHUNKS * _STREAMS)
    table(["Streams", "Added"], [[f"A chunk, of {_CHUNKS} to a stream", f"{each * 1e6:.1f} µs"]])


def server(requests: int) -> None:
    """Each request is a SERVER span with one model call, as under a web framework."""
    from opentelemetry import trace

    from reflight_otel import ReflightInstrumentor, open_store

    answer = httpx2.MockTransport(lambda _: httpx2.Response(200, content=completion(0)))
    client, tracer, rows = httpx2.Client(transport=answer), trace.get_tracer("app"), []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REFLIGHT_DIR"] = folder
        ReflightInstrumentor().instrument()
        for number in range(1, requests + 1):
            with tracer.start_as_current_span("POST /ask", kind=trace.SpanKind.SERVER):
                messages = [{"role": "user", "content": f"question {number}"}]
                client.post(_URL, json={"model": "gpt-4o-mini", "messages": messages})
            if number in (requests // 10, requests // 2, requests):
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                rows.append([f"Peak memory after {number:,} requests", f"{peak:.0f} MB"])
        ReflightInstrumentor().uninstrument()
        whole = "select count(*) n from runs where status = 'completed' and llm_calls = 1"
        rows.append(["Whole runs in the store", f"{open_store(folder).sql(whole)[0]['n']:,}"])
    table(["A server", "Figure"], rows)

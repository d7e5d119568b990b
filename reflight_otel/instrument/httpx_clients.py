"""The seam under the model SDKs: the transport of httpx2 and httpx.

A proxy is put before whichever transport the client picks, so it sees each attempt and each
redirect, and the SDK's own parsing, streaming and retries run unchanged at replay.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from types import ModuleType
from typing import Any

from reflight_otel.capture.flow import ASYNC, BLOCKING, END, Flow, run_blocking
from reflight_otel.capture.policy import Ended, Opened, cannot_serve
from reflight_otel.capture.scope import Scope, current, entered
from reflight_otel.instrument import exchanges, model_override
from reflight_otel.instrument.error_text import ended_without_credentials
from reflight_otel.instrument.exchanges import Exchange
from reflight_otel.instrument.outcomes import raise_if_error
from reflight_otel.instrument.patching import on_import, patch, wrap


def install() -> None:
    on_import("httpx2", _attach)
    on_import("httpx", _attach)
    patch("google.genai._api_client", "BaseApiClient._use_aiohttp", _prefer_httpx)


def _prefer_httpx(wrapped: Any, _client: Any, args: Any, kwargs: Any) -> Any:
    """google-genai takes aiohttp for async calls whenever it is installed."""
    return False if current() else wrapped(*args, **kwargs)


def _attach(httpx: ModuleType) -> None:
    library = _Library(httpx)

    def pick_transport(wrapped: Any, _client: Any, args: Any, kwargs: Any) -> Any:
        transport, scope = wrapped(*args, **kwargs), current()
        return _Proxy(transport, scope, library) if scope else transport

    wrap(httpx, "Client._transport_for_url", pick_transport)
    wrap(httpx, "AsyncClient._transport_for_url", pick_transport)


class _Library:
    def __init__(self, httpx: Any) -> None:
        self.response = httpx.Response
        # Each flow has its own class, because a response tells by that how to close its stream.
        self._streams = {
            BLOCKING: type("Stream", (_BlockingStream, httpx.SyncByteStream), {}),
            ASYNC: type("AsyncStream", (_AsyncStream, httpx.AsyncByteStream), {}),
        }

    def stream(self, body: "_Body", flow: Flow) -> Any:
        return self._streams[flow](body)


class _Proxy:
    def __init__(self, transport: Any, scope: Scope, library: _Library) -> None:
        self._transport = transport
        self._scope = scope
        self._library = library

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def handle_request(self, request: Any) -> Any:
        return run_blocking(self._handle(request, self._transport.handle_request, BLOCKING))

    async def handle_async_request(self, request: Any) -> Any:
        return await self._handle(request, self._transport.handle_async_request, ASYNC)

    async def _handle(self, request: Any, send: Callable[[Any], Any], flow: Flow) -> Any:
        exchange = None
        target = exchanges.target_of(self._scope, request.method, str(request.url), request.headers)
        if target:
            body = await flow.result(request.read() if flow.blocks else request.aread())
            target, request, body = model_override.in_httpx(self._scope, target, request, body)
            exchange = await exchanges.begin(self._scope, target, body, flow)
        if exchange is None:
            return await flow.result(send(request))
        if exchange.served:
            return await self._serve(exchange, flow)
        try:
            with entered(None):
                response = await flow.result(send(request))
        except BaseException as error:
            exchange.report(ended_without_credentials(error))
            raise
        exchange.opened(response.status_code, response.headers.multi_items())
        if hasattr(response, "_content"):  # A mock transport's reply arrives already read.
            if response.content:
                exchange.report(response.content)
            exchange.report(Ended())
        else:
            live = _LiveBody(exchange, response.stream, self._decoder(response))
            response.stream = self._library.stream(live, flow)
        return response

    def _decoder(self, response: Any) -> Any:
        """The agent gets the bytes as they came. Ours are decoded by a second, equal decoder."""
        encoding = response.headers.get("content-encoding")
        if encoding is None:
            return None
        twin = self._library.response(200, headers={"content-encoding": encoding}, stream=())
        return twin._get_content_decoder()

    async def _serve(self, exchange: Exchange, flow: Flow) -> Any:
        first = await exchange.next(flow)
        if isinstance(first, Ended):
            raise_if_error(self._scope, first)
        if not isinstance(first, Opened):
            cannot_serve(self._scope.policy, "the recorded response has no status")
        status, headers = exchanges.head_of(first)
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        stream = self._library.stream(_ServedBody(exchange), flow)
        return self._library.response(status, headers=encoded, stream=stream)


class _Body:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    async def next(self, flow: Flow) -> Any:
        """The next bytes, or `END`."""

    async def close(self, flow: Flow) -> None:
        self._exchange.closed()

    def __del__(self) -> None:
        self._exchange.closed()


class _ServedBody(_Body):
    async def next(self, flow: Flow) -> Any:
        delivery = await self._exchange.next(flow)
        if isinstance(delivery, Ended):
            raise_if_error(self._exchange.scope, delivery)
            return END
        return delivery


class _LiveBody(_Body):
    def __init__(self, exchange: Exchange, stream: Any, decoder: Any) -> None:
        super().__init__(exchange)
        self._stream = stream
        self._decoder = decoder
        self._pieces: Any = None

    async def next(self, flow: Flow) -> Any:
        try:
            if self._pieces is None:
                self._pieces = iter(self._stream) if flow.blocks else aiter(self._stream)
            piece = await flow.next(self._pieces)
        except BaseException as error:
            self._exchange.report(ended_without_credentials(error))
            raise
        if self._decoder:
            self._keep_decoded(piece)
        elif piece and piece is not END:
            self._exchange.report(bytes(piece))
        if piece is END:
            self._exchange.report(Ended())
        return piece

    def _keep_decoded(self, piece: Any) -> None:
        try:
            decoded = self._decoder.flush() if piece is END else self._decoder.decode(piece)
            # httpx2 yields the decoded pieces, where httpx returns them joined.
            for data in filter(None, [decoded] if isinstance(decoded, bytes) else decoded):
                self._exchange.report(data)
        except Exception as error:  # The agent's own decoder is about to raise the same.
            self._exchange.report(ended_without_credentials(error))

    async def close(self, flow: Flow) -> None:
        await super().close(flow)
        await flow.result(self._stream.close() if flow.blocks else self._stream.aclose())


class _BlockingStream:
    def __init__(self, body: _Body) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        while (piece := run_blocking(self._body.next(BLOCKING))) is not END:
            yield piece

    def close(self) -> None:
        run_blocking(self._body.close(BLOCKING))


class _AsyncStream:
    def __init__(self, body: _Body) -> None:
        self._body = body

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        piece: bytes = await self._body.next(ASYNC)
        if piece is END:
            raise StopAsyncIteration
        return piece

    async def aclose(self) -> None:
        await self._body.close(ASYNC)

"""`Response.raw`, through which requests reads every body.

A recording holds the pieces as the program read them, so a replay hands over the same pieces.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from reflight_otel.capture.flow import BLOCKING, run_blocking
from reflight_otel.capture.policy import Ended
from reflight_otel.instrument.error_text import ended_without_credentials
from reflight_otel.instrument.exchanges import Exchange
from reflight_otel.instrument.outcomes import raise_if_error

_BLOCK = 1 << 16
_Raw: Any = object
"""Stands for urllib3's `HTTPResponse`, to whose subclass these classes lend their members."""


@cache
def _mixed(ours: type, theirs: type) -> Any:
    return type(theirs.__name__, (theirs,), {"_base": theirs, **_members(ours)})


def _members(ours: type) -> dict[str, Any]:
    """Copied rather than inherited: a live object can change only to a class of the same layout."""
    return {
        name: member
        for name, member in vars(ours).items()
        if callable(member) or not name.startswith("__")
    }


def tap(response: Any, exchange: Exchange) -> None:
    """Changes the class of the real object, so that all else about it stays as it was."""
    if isinstance(response._content, bytes):  # A mock's reply arrives already read.
        if response._content:
            exchange.report(response._content)
        exchange.report(Ended())
    else:
        response.raw._exchange = exchange
        response.raw.__class__ = _mixed(_Tapped, response.raw.__class__)


def served(
    exchange: Exchange, request: Any, status: int, reason: str, headers: list[tuple[str, str]]
) -> Any:
    raw = _mixed(_Served, sys.modules["urllib3.response"].HTTPResponse)(
        headers=headers,
        status=status,
        reason=reason,
        version=11,
        preload_content=False,
        decode_content=False,
        request_method=request.method,
        request_url=request.path_url,
    )
    raw._exchange = exchange
    return raw


class _Tapped(_Raw):  # type: ignore[misc]
    _exchange: Exchange
    _reading = False

    def _take(self, read: Callable[[], Any], decoded: bool | None) -> Any:
        self._reading = True
        try:
            data = read()
        except BaseException as error:
            self._exchange.report(ended_without_credentials(error))
            raise
        finally:
            self._reading = False
        if data:
            self._exchange.report(bytes(data))
            if not decoded and self.headers.get("content-encoding", "identity") != "identity":
                self._exchange.scope.policy.note(
                    "the program read a compressed response through Response.raw. A replay gives "
                    "the same bytes, but no content-encoding header."
                )
        return data

    def _decodes(self, decode_content: bool | None) -> bool:
        return bool(self.decode_content if decode_content is None else decode_content)

    def read(
        self, amt: int | None = None, decode_content: bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        data = self._take(
            lambda: self._base.read(self, amt, decode_content, *args, **kwargs),
            self._decodes(decode_content),
        )
        if amt is None or amt < 0 or (amt and not data):
            self._exchange.report(Ended())
        return data

    def read1(self, amt: int | None = None, decode_content: bool | None = None) -> Any:
        data = self._take(
            lambda: self._base.read1(self, amt, decode_content), self._decodes(decode_content)
        )
        if amt != 0 and not data:
            self._exchange.report(Ended())
        return data

    def read_chunked(
        self, amt: int | None = None, decode_content: bool | None = None
    ) -> Iterator[bytes]:
        pieces = self._base.read_chunked(self, amt, decode_content)
        try:
            while piece := self._take(lambda: next(pieces, None), decode_content):
                yield piece
            self._exchange.report(Ended())
        finally:
            self._exchange.closed()  # urllib3 drops the connection when this is abandoned.
            pieces.close()

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        yield from self._base.stream(self, *args, **kwargs)
        self._exchange.report(Ended())

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        if not self._reading:  # urllib3 closes a broken response before it raises.
            self._exchange.closed()
        self._base.close(self)


class _Served(_Raw):  # type: ignore[misc]
    _exchange: Exchange | None = None
    _rest = b""

    def read1(self, amt: int | None = None, decode_content: bool | None = None) -> bytes:
        while amt != 0 and not self._rest and (exchange := self._exchange):
            delivery = run_blocking(exchange.next(BLOCKING))
            if isinstance(delivery, Ended):
                self._exchange = None
                raise_if_error(exchange.scope, delivery)
            elif isinstance(delivery, bytes):
                self._rest = delivery
        size = len(self._rest) if amt is None or amt < 0 else amt
        data, self._rest = self._rest[:size], self._rest[size:]
        self._fp_bytes_read += len(data)
        return data

    def read(
        self,
        amt: int | None = None,
        decode_content: bool | None = None,
        cache_content: bool = False,
    ) -> bytes:
        if amt is not None and amt >= 0:
            return self.read1(amt)
        data = b"".join(iter(self.read1, b""))
        if cache_content:
            self._body = data
        return data

    def stream(
        self, amt: int | None = _BLOCK, decode_content: bool | None = None
    ) -> Iterator[bytes]:
        try:
            while piece := self.read1(amt):
                yield piece
        finally:
            if self.chunked:
                self.close()

    read_chunked = stream

    @property
    def data(self) -> bytes:
        return self._body or self.read(cache_content=True)

    @property
    def closed(self) -> bool:
        return self._exchange is None and not self._rest

    def isclosed(self) -> bool:
        return self.closed

    def close(self) -> None:
        if self._exchange:
            self._exchange.closed()
        self._exchange, self._rest = None, b""

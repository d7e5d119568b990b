"""Notices connections that the recording does not cover, before they are made.

Sockets are the last line. HTTP clients are watched too, since they may reuse an open connection,
and so are the commonest clients that connect from C.
"""

import ipaddress
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from reflight_otel.capture.policy import Escape
from reflight_otel.capture.scope import current
from reflight_otel.capture.usercode import callers, is_user_frame
from reflight_otel.instrument import telemetry
from reflight_otel.instrument.patching import patch
from reflight_otel.providers.apis import classify

_PLUMBING = ("multiprocessing.", "_pydev", "pydevd", "debugpy.", "execnet.")
_MODEL_PATH = re.compile(r"/model/.+/(invoke|converse)|/v1/(realtime|messages|responses)|Generate")
_MOST_ADDRESSES = 1000


class _Mentioned(set[str]):
    """A request, its look-up and its connection are one escape."""


class _HostOfAddress(dict[str, str]):
    """So that a connection is reported, and allowed, by the name that the program used."""


def reaching(host: object, port: object = None, path: str = "", client: str = "") -> None:
    scope = current()
    if scope is None or scope.within:
        return
    address = os.fsdecode(host) if isinstance(host, bytes) else str(host)
    name = scope.state(_HostOfAddress).get(address, address)
    suffix = f":{port}" if port else ""
    mentioned = scope.state(_Mentioned)
    if (name + suffix in mentioned and not scope.policy.offline) or _is_plumbing():
        return
    if telemetry.is_sending():
        if scope.policy.offline:
            raise ConnectionRefusedError("no telemetry is sent during a replay")
        return
    mentioned.add(name + suffix)
    path = path.partition("?")[0]
    model = client and (classify("POST", path, None) or _MODEL_PATH.search(path))
    scope.policy.escape(
        Escape(
            kind="network",
            target=name + suffix,
            aliases=(address + suffix,),
            site=scope.site(),
            detail=f"a model call through {client}" if model else None,
        )
    )


def _is_plumbing() -> bool:
    for frame in callers():
        module = str(frame.f_globals.get("__name__"))
        if is_user_frame(frame) or module.startswith("reflight_otel.instrument.concurrency"):
            return False
        if module.startswith(_PLUMBING):
            return True
    return False


def _before(notice: Callable[..., None]) -> Any:
    """`notice` gets the instance and the arguments. If they are odd, the real call says so."""

    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if current():
            with suppress(TypeError, ValueError, AttributeError, LookupError):
                notice(instance, *args, **kwargs)
        return wrapped(*args, **kwargs)

    return wrapper


def _connect(_socket: Any, *args: Any) -> None:
    address = args[-1]
    reaching(*(address[:2] if isinstance(address, tuple) else (address,)))


def _needs_dns(host: Any) -> bool:
    name = os.fsdecode(host) if isinstance(host, bytes) else host
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return bool(name) and name not in ("localhost", socket.gethostname())
    return False


def _look_up(_module: Any, host: Any, port: Any = None, *_: Any, **__: Any) -> None:
    if _needs_dns(host):
        reaching(host, port)


def _remember_addresses(wrapped: Any, _module: Any, args: Any, kwargs: Any) -> Any:
    found = _before(_look_up)(wrapped, None, args, kwargs)
    if (host := args[0] if args else kwargs.get("host")) and (scope := current()):
        hosts = scope.state(_HostOfAddress)
        if len(hosts) > _MOST_ADDRESSES:
            hosts.clear()
        hosts.update({str(entry[4][0]): os.fsdecode(host) for entry in found})
    return found


def _url(url: object, client: str) -> None:
    parts = urlsplit(str(url))
    default = 443 if parts.scheme in ("https", "wss") else 80
    if parts.hostname:
        reaching(parts.hostname, parts.port or default, parts.path, client)


def _httpx(_transport: Any, request: Any) -> None:
    _url(request.url, "")


def _http_client(connection: Any, _method: str, url: str, *_: Any, **__: Any) -> None:
    reaching(connection.host, connection.port, url, "urllib or boto3")


def _aiohttp(session: Any, _method: str, url: Any, **_: Any) -> None:
    _url(session._build_url(url), "aiohttp")


def _websocket(_protocol: Any, uri: Any, **_: Any) -> None:
    reaching(uri.host, uri.port, uri.path, "websockets")


def _uvloop(_loop: Any, _factory: Any, host: Any = None, port: Any = None, **_: Any) -> None:
    if host:
        reaching(host, port)


def _grpc(channel: Any, method: str, *_: Any, **__: Any) -> None:
    reaching(os.fsdecode(channel._target).rpartition("/")[2], None, method, "gRPC")


def _postgres(_owner: Any, conninfo: str | None = None, *_: Any, **keywords: Any) -> None:
    text = conninfo or keywords.get("dsn") or keywords.get("conninfo") or ""
    named = re.search(r"\bhost\s*=\s*'?([^\s'&]+)", text)
    host = keywords.get("host") or (named[1] if named else urlsplit(text).hostname)
    reaching(host or os.environ.get("PGHOST") or "localhost")


def install() -> None:
    patch("socket", "getaddrinfo", _remember_addresses)
    for name in ("gethostbyname", "gethostbyname_ex"):
        patch("socket", name, _before(_look_up))
    for name in ("connect", "connect_ex", "sendto"):
        patch("socket", f"socket.{name}", _before(_connect))
    watched: list[tuple[str, str, Callable[..., None]]] = [
        ("http.client", "HTTPConnection.putrequest", _http_client),
        ("aiohttp.client", "ClientSession._request", _aiohttp),
        ("websockets.client", "ClientProtocol.__init__", _websocket),
        ("uvloop", "Loop.create_connection", _uvloop),
        ("grpc._channel", "Channel.unary_unary", _grpc),
        ("psycopg2", "connect", _postgres),
        ("psycopg.connection", "Connection.connect", _postgres),
        ("psycopg.connection_async", "AsyncConnection.connect", _postgres),
    ]
    for httpx in ("httpx", "httpx2"):
        watched.append((httpx, "HTTPTransport.handle_request", _httpx))
        watched.append((httpx, "AsyncHTTPTransport.handle_async_request", _httpx))
    for module, name, notice in watched:
        patch(module, name, _before(notice), needed=False)

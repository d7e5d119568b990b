"""The seams in the MCP client: its session, where requests are answered, and its transports.

The files that do the work import anyio, so they are loaded only once the program has imported mcp.
"""

from functools import partial
from types import ModuleType

from reflight_otel.instrument.patching import on_import, wrap

_TRANSPORTS = {
    "mcp.client.stdio": "stdio_client",
    "mcp.client.streamable_http": "streamable_http_client",
    "mcp.client.sse": "sse_client",
}


def install() -> None:
    on_import("mcp.client.session", _attach_session)
    for module, name in _TRANSPORTS.items():
        on_import(module, partial(_attach_transport, name))
    on_import("mcp.client.streamable_http", _attach_posts, needed=False)
    on_import("mcp.client.client", _attach_client, needed=False)


def _attach_session(module: ModuleType) -> None:
    from reflight_otel.instrument import mcp_sessions

    wrap(module, "ClientSession._run_middleware", mcp_sessions.send_request)
    wrap(module, "ClientSession._notify_raw", mcp_sessions.send_notification)
    wrap(module, "ClientSession._on_request", mcp_sessions.answer_server)
    wrap(module, "ClientSession._on_notify", mcp_sessions.handle_notification)


def _attach_transport(name: str, module: ModuleType) -> None:
    from reflight_otel.instrument import mcp_transports

    mcp_transports.take_over(getattr(module, name))


def _attach_posts(module: ModuleType) -> None:
    from reflight_otel.instrument import mcp_calls

    wrap(module, "StreamableHTTPTransport._handle_post_request", mcp_calls.post)


def _attach_client(module: ModuleType) -> None:
    from reflight_otel.instrument import mcp_sessions

    wrap(module, "Client._build_session", mcp_sessions.build_session)

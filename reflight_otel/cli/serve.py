"""`reflight serve`"""

import click

from reflight_otel.cli import render
from reflight_otel.cli.options import store_option
from reflight_otel.schemas.layout import Layout
from reflight_otel.web.receiver import is_loopback, receiver_app
from reflight_otel.web.serving import listen, serve, url_of


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--otlp-port",
    type=click.IntRange(0, 65535),
    required=True,
    metavar="PORT",
    help="Receive traces over OTLP/HTTP on this port, usually 4318.",
)
@store_option
def command(host: str, otlp_port: int) -> None:
    """Receive traces into the store, from an agent or a Collector."""
    layout, receiver = Layout.find(), listen(host, otlp_port)
    on_loopback = is_loopback(receiver.getsockname()[0])
    render.hint(f"Receiving OTLP/HTTP at {url_of(receiver)}/v1/traces")
    if not on_loopback:
        render.hint("There is no authentication: whoever can reach this address can add runs.")
    serve({receiver: receiver_app(layout, on_loopback=on_loopback)})

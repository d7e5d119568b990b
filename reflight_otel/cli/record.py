"""`reflight record`"""

import sys
from importlib import import_module
from threading import Thread
from typing import Any

import click

from reflight_otel.api.child import shell_status
from reflight_otel.api.launch import record_command
from reflight_otel.api.programs import Program
from reflight_otel.capture.settings import Settings
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.cli.run_options import COMMAND_FOLLOWS, recording_options
from reflight_otel.schemas.layout import Layout


@click.command("record", context_settings=COMMAND_FOLLOWS)
@recording_options
@json_option
@store_option
@click.argument("program", metavar="-- CMD...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(program: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Run a command, and record the model and tool calls of every Python process in it.

    The command's output passes through, and its exit status is ours. With --json its output
    goes to stderr, and the run to stdout.

    \b
      reflight record -- python agent.py
      reflight record --tool db:fetch_order --http qdrant.internal -- python agent.py
    """
    settings = Settings.from_environment().override(**given)
    # The store is slow to import, and is not needed until the command has ended.
    loading = Thread(target=import_module, args=["reflight_otel.cli.recorded"])
    loading.start()
    recorded = record_command(
        Program(program), settings, Layout.find(), echo_to=2 if as_json else 1
    )
    loading.join()
    from reflight_otel.cli.recorded import report_recorded

    report_recorded(recorded.run_id, as_json=as_json)
    sys.exit(shell_status(recorded.finished.status))

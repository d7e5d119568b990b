"""The options of the commands that run an agent."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

COMMAND_FOLLOWS = {"allow_interspersed_args": False}


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def _many(flag: str, name: str, metavar: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, name, metavar=metavar, multiple=True, help=help)


def _count(flag: str, name: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, name, type=click.IntRange(min=0), metavar="N", help=help)


volatile_option = _many(
    "--volatile", "volatile", "FIELD", "Ignore a request field in matching, as metadata.request_id."
)

redact_option = _many(
    "--redact", "redact", "RULE", "Also mask `pii`, or what this regular expression matches."
)

recording_options = together(
    click.option("--name", help="The run's name. [default: the script's]"),
    click.option("--task", help="What the agent was asked to do."),
    _many("--tool", "tools", "[NAME=]MOD:FN", "Record this function as a tool."),
    click.option(
        "--discover/--no-discover",
        default=None,
        help="Find the function behind each tool that a request declares. [default: on]",
    ),
    _many("--package", "packages", "NAME", "Count this installed package as your own code."),
    _many("--http", "http", "HOST", "Also record HTTP traffic to this host."),
    _many("--header", "headers", "NAME", "Also keep this response header."),
    volatile_option,
    redact_option,
    click.option(
        "--draws/--no-draws",
        default=None,
        help="Record the clock and random values in your own code. [default: on]",
    ),
    click.option(
        "--draw-secrets", is_flag=True, default=None, help="Record secrets and os.urandom too."
    ),
    click.option(
        "--max-cost", "max_cost_usd", type=float, metavar="USD", help="Kill the run at this cost."
    ),
    _count("--max-tokens", "max_total_tokens", "Kill the run at this many tokens."),
    _count("--max-llm-calls", "max_llm_calls", "Kill the run after this many model calls."),
    _count("--loop-breaker", "loop_breaker", "Kill the run after N identical tool calls in a row."),
    click.option(
        "--cache-tools",
        "cache_tool_calls",
        is_flag=True,
        default=None,
        help="Answer a repeated tool call with its first result.",
    ),
)

match_option = click.option(
    "--match",
    type=click.Choice(["strict", "lenient", "lookup"]),
    help="strict: in the recorded order. lenient: in any order, once each. "
    "lookup: any number of times. [default: strict]",
)
allow_tool_option = _many(
    "--allow-tool", "allow_tools", "NAME|all", "Run this uncaught tool for real."
)
allow_options = together(
    allow_tool_option,
    _many("--allow-network", "allow_network", "HOST|all", "Let the program reach this host."),
    _many("--allow-subprocess", "allow_subprocess", "NAME|all", "Let the program start this one."),
)
agent_option = click.option(
    "--agent",
    metavar="MOD:FN",
    help="Call this function instead of a command, with the run's task if it takes an argument.",
)

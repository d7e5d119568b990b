"""`input()`, so that an agent that chats with a person replays without one."""

import builtins
import sys
from collections.abc import Callable
from typing import Any

from reflight_otel.capture import codec
from reflight_otel.capture.flow import BLOCKING, run_blocking
from reflight_otel.capture.policy import Ended, cannot_serve
from reflight_otel.capture.scope import Scope, current
from reflight_otel.capture.usercode import callers
from reflight_otel.instrument.outcomes import ended_by, raise_if_error, rebuild
from reflight_otel.instrument.patching import wrap
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.terminal import printable

_DEBUGGERS = frozenset({"pdb", "bdb", "code", "IPython.core.debugger"})


def install() -> None:
    wrap(builtins, "input", _input)


def _input(wrapped: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
    scope = current()
    if scope is None or any(frame.f_globals.get("__name__") in _DEBUGGERS for frame in callers()):
        return wrapped(*args, **kwargs)
    return run_blocking(_ask(scope, lambda: wrapped(*args, **kwargs), args[0] if args else ""))


async def _ask(scope: Scope, ask: Callable[[], str], prompt: object) -> Any:
    """The prompt is not part of the call: rewording it changes nothing that the model sees."""
    ticket = await scope.policy.begin(scope.call(Kind.INPUT, "input", b"{}", {}), BLOCKING)
    if ticket.served:
        print(prompt, end="", flush=True)
        ended = await ticket.next(BLOCKING)
        if not isinstance(ended, Ended):
            cannot_serve(scope.policy, "the recorded input is malformed")
        raise_if_error(scope, ended)
        line = rebuild(scope, ended.response)
        if sys.stdout.isatty():  # The terminal echoed it when it was typed.
            print(printable(str(line)), file=sys.stderr, flush=True)
        return line
    try:
        line = ask()
    except BaseException as error:
        ticket.report(ended_by(error))
        raise
    ticket.report(Ended(response=codec.encode(line).data))
    return line

"""`python -m reflight_otel.api.call_agent module:function`: an agent function as a program.

The function is given the task if it takes an argument, and what it returns is the final text.
"""

import asyncio
import inspect
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from reflight_otel.api.contexts import set_final_text
from reflight_otel.capture import faults, usercode
from reflight_otel.schemas.errors import ReflightError


def load_function(name: str) -> Callable[..., Any]:
    path, _, qualname = name.partition(":")
    module = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    usercode.claim_packages([module.partition(".")[0]])
    try:
        found: Any = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ReflightError(f"{name}: there is no module {module} in {os.getcwd()}") from None
    for word in qualname.split("."):
        found = getattr(found, word, None)
    if not callable(found):
        raise ReflightError(f"{name}: module {module} has no function {qualname}")
    function: Callable[..., Any] = found
    return function


def call_agent(function: Callable[..., Any], task: str | None) -> str | None:
    signature = inspect.signature(function)
    arguments = _fitting(signature, [task] if task is not None else []) or _fitting(signature, [])
    if arguments is None:
        raise ReflightError(
            f"{function.__name__}{signature} needs more than "
            f"{'the task' if task is not None else 'this run has: it has no task'}. "
            "Name a function that takes the task, or nothing."
        )
    result = function(*arguments.args)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    if result is not None:
        set_final_text(str(result))
    return None if result is None else str(result)


def _fitting(signature: inspect.Signature, arguments: list[Any]) -> inspect.BoundArguments | None:
    try:
        return signature.bind(*arguments)
    except TypeError:
        return None


def main() -> None:
    try:
        text = call_agent(load_function(sys.argv[1]), os.environ.get("REFLIGHT_TASK"))
    except ReflightError as error:
        faults.say(str(error))
        sys.exit(2)
    if text is not None:
        print(text)


if __name__ == "__main__":
    main()

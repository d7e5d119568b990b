"""Reroutes a function's calls by replacing its code.

That reaches every reference to the function, in dicts, closures, classes and `__main__` alike,
and the function keeps its identity, signature, defaults and source.
"""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from reflight_otel.capture.usercode import TRAMPOLINE_MARK

Handler: TypeAlias = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]
"""Given the function as it was, and a call's arguments. Returns what a call would: a value, a
coroutine or a generator."""

_PLACEHOLDER = "<the original code>"
_BODIES = {
    0: "def _({parameters}): return {call}",
    inspect.CO_GENERATOR: "def _({parameters}): return (yield from {call})",
    inspect.CO_COROUTINE: "async def _({parameters}): return await {call}",
    inspect.CO_ASYNC_GENERATOR: """async def _({parameters}):
        _r_items = {call}
        _r_next = _r_items.asend(None)
        while True:
            try: _r_item = await _r_next
            except StopAsyncIteration: return
            try: _r_next = _r_items.asend((yield _r_item))
            except GeneratorExit: await _r_items.aclose(); raise
            except BaseException as _r_error: _r_next = _r_items.athrow(_r_error)""",
}
SHAPES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_routes: dict[int, tuple[CodeType, CodeType, Handler]] = {}
"""By the id of the original code: that code, its trampoline, and the handler."""


def original_code(function: FunctionType) -> CodeType:
    code = function.__code__
    if TRAMPOLINE_MARK in code.co_names:
        inner = (c for c in code.co_consts if isinstance(c, CodeType))
        return next((c for c in inner if id(c) in _routes), code)
    return code


def handler_of(code: CodeType) -> Handler | None:
    return _routes[id(code)][2] if id(code) in _routes else None


def reroute(function: FunctionType, handler: Handler) -> None:
    """The handler replaces any earlier one, for all the functions made from this definition."""
    code = original_code(function)
    trampoline = _routes[id(code)][1] if id(code) in _routes else _trampoline(code)
    _routes[id(code)] = (code, trampoline, handler)
    function.__code__ = trampoline


def forwarder(shape: int, handler: Callable[..., Any], target: Any) -> FunctionType:
    """A new function of the given shape, which calls `handler(target, args, kwargs)`."""
    made: FunctionType = _forwarder_factory(shape)(handler, target)
    return made


@cache
def _forwarder_factory(shape: int) -> Any:
    body = _BODIES[shape].format(parameters="*args, **kwargs", call="handle(target, args, kwargs)")
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(
        compile(f"def make(handle, target):\n    {body}\n    return _", "<tool>", "exec"), namespace
    )
    return namespace["make"]


def _trampoline(code: CodeType) -> CodeType:
    """It holds the original code as a constant, so it still works once pickled by value."""
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keyword = [next(names) for _ in range(code.co_kwonlyargcount)]
    star = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    double_star = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    only = code.co_posonlyargcount
    parameters = [*positional[:only], *["/"][:only], *positional[only:]]
    parameters += [*(star or ["*"][: len(keyword)]), *keyword, *double_star]
    call = (
        f"__import__({__name__!r}, fromlist='_').{TRAMPOLINE_MARK}({_PLACEHOLDER!r}, "
        f"lambda: [{', '.join(code.co_freevars)}], [{', '.join(positional + star)}], "
        f"{{{', '.join([f'{name!r}: {name}' for name in keyword] + double_star)}}})"
    )
    body = _BODIES[code.co_flags & SHAPES].format(parameters=", ".join(parameters), call=call)
    tree = ast.parse(f"def _outer({', '.join(code.co_freevars)}):\n    {body}")
    for node in ast.walk(tree):  # A traceback shows the `def` line, and no unrelated one.
        if hasattr(node, "lineno"):
            line = code.co_firstlineno
            vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    made = _inner(_inner(compile(tree, code.co_filename, "exec", dont_inherit=True)))
    if made.co_freevars != code.co_freevars:
        raise ValueError(f"cannot reroute {code.co_qualname}: its closure has an unknown order")
    constants = (code if isinstance(c, str) and c == _PLACEHOLDER else c for c in made.co_consts)
    return made.replace(
        co_name=code.co_name, co_qualname=code.co_qualname, co_consts=tuple(constants)
    )


def _inner(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _reflight_dispatch(
    code: CodeType, context: FunctionType, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """`context` is a lambda, which brings the function's globals and its closure."""
    original = FunctionType(code, context.__globals__, None, None, context.__closure__)
    handler = handler_of(code)
    return handler(original, tuple(args), kwargs) if handler else original(*args, **kwargs)

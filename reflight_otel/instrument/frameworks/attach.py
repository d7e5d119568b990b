"""What the frameworks' seams share in attaching themselves.

Each waits for a public module and looks up the private names from there: a hook on a private module
would stay silent once that was renamed. Each expects its tools' names only after its dispatch is
patched, since an expected tool that no seam sees is taken not to have run.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from functools import partial, wraps
from types import FunctionType
from typing import Any, TypeAlias

import wrapt

from reflight_otel.capture.flow import Flow, run_blocking
from reflight_otel.instrument.patching import Wrapper

Logic: TypeAlias = Callable[
    [Any, Any, tuple[Any, ...], dict[str, Any], Flow], Coroutine[Any, Any, Any]
]
"""A wrapper that is written once for a function and its async twin."""


def driven(logic: Logic, flow: Flow) -> Wrapper:
    if flow.blocks:
        return lambda wrapped, instance, args, kwargs: run_blocking(
            logic(wrapped, instance, args, kwargs, flow)
        )
    return partial(_awaited, logic, flow)


async def _awaited(
    logic: Logic, flow: Flow, wrapped: Any, instance: Any, args: Any, kwargs: Any
) -> Any:
    return await logic(wrapped, instance, args, kwargs, flow)


def wrap_method(owner: type, name: str, wrapper: Wrapper) -> None:
    """For a class of the user's, which may be pickled by value, as wrapt's proxies cannot be."""
    method = vars(owner)[name]
    if not isinstance(method, FunctionType):
        wrapt.wrap_function_wrapper(owner, name, wrapper)
        return

    def plain(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(method, self), self, args, kwargs)

    async def awaited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await plain(self, *args, **kwargs)

    setattr(owner, name, wraps(method)(awaited if inspect.iscoroutinefunction(method) else plain))


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def subclasses(base: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for child in children:
        yield child
        yield from subclasses(child)

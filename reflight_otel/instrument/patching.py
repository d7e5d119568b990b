"""Attaches wrappers to libraries, when and if the program imports them."""

import os
from collections.abc import Callable
from copy import deepcopy
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, TypeAlias

import wrapt

from reflight_otel.capture import faults
from reflight_otel.capture.scope import current

Wrapper: TypeAlias = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""wrapt's form: the wrapped function, its instance, and the call's arguments."""

missing: list[str] = []
"""The seams that could not attach. Many are private names, which a library may drop."""
_patched: set[tuple[int, str]] = set()


class _Method(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """wrapt's own wrappers refuse to be pickled or copied, and programs do both to functions."""

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        if self._self_instance is None:
            return resolve_name, (":".join(self._self_parent._self_home),)
        return getattr, (self._self_instance, self._self_parent._self_home[1].rpartition(".")[2])

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        find, arguments = self.__reduce_ex__(None)
        return find(*deepcopy(arguments, memo))


class _Function(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _Method

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return resolve_name, (":".join(self._self_home),)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, _memo: dict[int, Any]) -> Any:
        return self


def on_import(module: str, attach: Callable[[ModuleType], None], *, needed: bool = True) -> None:
    """Without a `needed` seam, recording warns and a replay stops."""

    def hook(imported: ModuleType) -> None:
        try:
            attach(imported)
        except Exception as error:
            if needed:
                _report(module, error)
            elif os.environ.get("REFLIGHT_DEBUG"):
                raise

    wrapt.register_post_import_hook(hook, module)


def wrap(module: ModuleType, name: str, wrapper: Wrapper) -> None:
    """Once only: `httpx2.alias_httpx()` gives one module two names."""
    if (id(module), name) not in _patched:
        made = wrapt.wrap_object(module, name, _Function, (wrapper,))
        made._self_home = (module.__name__, name)
        _patched.add((id(module), name))


def patch(module: str, name: str, wrapper: Wrapper, *, needed: bool = True) -> None:
    """`name` is a function's or `Class.method`."""
    on_import(module, lambda imported: wrap(imported, name, wrapper), needed=needed)


def _report(module: str, error: Exception) -> None:
    message = (
        f"cannot attach to this version of {module} ({error}), so its calls are neither recorded "
        "nor replayed. Upgrade reflight-otel, or pin an older release of that library"
    )
    missing.append(message)
    scope = current()
    if scope and scope.policy.serving:
        scope.policy.fail(message)
    faults.say_once(message)

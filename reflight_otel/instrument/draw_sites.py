"""What the clock and chance seams share: stand-in functions, and where a draw is made."""

import functools
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

from reflight_otel.capture.draws import line_hash
from reflight_otel.capture.policy import Drawn, DrawSite
from reflight_otel.capture.scope import Scope, current
from reflight_otel.capture.usercode import is_our_code, is_user_code, is_user_frame

_MOST_SITES = 10_000
_sites: dict[tuple[CodeType, int, str, object], DrawSite] = {}


@dataclass(frozen=True, slots=True)
class Caller:
    """The user's code, about to draw."""

    scope: Scope
    frame: FrameType

    def site(self, source: str) -> DrawSite:
        code, outer = self.frame.f_code, self.frame.f_back
        outer = outer if outer and is_user_frame(outer) and not is_our_code(outer.f_code) else None
        key = (code, self.frame.f_lasti, source, outer and (outer.f_code, outer.f_lasti))
        if (site := _sites.get(key)) is None:
            if len(_sites) >= _MOST_SITES:
                _sites.clear()
            line, caller = _hash_of(self.frame), _hash_of(outer) if outer else ""
            site = _sites[key] = DrawSite(source, code.co_qualname, line, code.co_filename, caller)
        return site

    def draw(self, source: str, take: Callable[[], Drawn]) -> Drawn | None:
        return self.scope.policy.draw(self.site(source), self.scope.lane, take)


def _hash_of(frame: FrameType) -> str:
    return line_hash(linecache.getline(frame.f_code.co_filename, frame.f_lineno))


def caller_at(frame: FrameType | None) -> Caller | None:
    """None unless the user's code is calling, within a run that keeps draws."""
    scope = current()
    if scope is None or not scope.settings.draws:
        return None
    while frame and not is_user_frame(frame):
        if not _fills_in_defaults(frame):
            return None
        frame = frame.f_back
    return Caller(scope, frame) if frame else None


def _fills_in_defaults(frame: FrameType) -> bool:
    """pydantic, dataclasses and attrs call a `default_factory` on the user's behalf."""
    return _is_generated_init(frame) or "/pydantic/" in frame.f_code.co_filename


def _is_generated_init(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and frame.f_code.co_filename[0] == "<"


class StandIn:
    """Takes a module function's place. Like a built-in, it does not bind as a method."""

    def __init__(self, module: ModuleType, name: str, for_user: Callable[..., Any]) -> None:
        """`for_user` gets the caller, the real function and the arguments."""
        self.real = getattr(module, name)
        functools.update_wrapper(self, self.real, updated=())
        vars(self).update(__module__=module.__name__, __name__=name, __qualname__=name)
        self.module, self.name = module, name
        self._for_user = for_user

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if caller := caller_at(sys._getframe().f_back):
            return self._for_user(caller, self.real, *args, **kwargs)
        return self.real(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return repr(self.real)


def replace_functions(module: ModuleType, table: dict[str, Callable[..., Any]]) -> list[StandIn]:
    stand_ins = [StandIn(module, name, table[name]) for name in table if hasattr(module, name)]
    for stand_in in stand_ins:
        setattr(module, stand_in.name, stand_in)
    # The user's modules may have said `from time import time` before the first run began.
    by_real = {id(stand_in.real): stand_in for stand_in in stand_ins}
    for name, loaded in list(sys.modules.items()):
        members = vars(loaded) if type(loaded) is ModuleType else {}
        file = members.get("__file__") or "<stdin>"
        if isinstance(file, str) and is_user_code(file, name):
            members.update(
                {k: by_real[id(v)] for k, v in list(members.items()) if id(v) in by_real}
            )
    return stand_ins

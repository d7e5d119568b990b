"""The wall clock, as the user's code reads it. Monotonic clocks are left alone."""

import ctypes
import datetime as dt
import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from reflight_otel.capture import faults
from reflight_otel.instrument.draw_sites import Caller, StandIn, caller_at, replace_functions
from reflight_otel.instrument.patching import on_import, wrap

_time, _time_ns, _localtime = time.time, time.time_ns, time.localtime
_stand_ins: list[StandIn] = []
_methods: list[tuple[type, str, Any, Any]] = []


class _Shift:
    """How far a replay's clock is from the real one. Unrecorded readings carry on from it."""

    seconds = 0.0


def _seconds(caller: Caller, _real: Any = None) -> float:
    value = caller.draw("time", _time)
    return _settled(caller, value if isinstance(value, int | float) else None)


def _nanoseconds(caller: Caller, _real: Any) -> int:
    value = caller.draw("time_ns", _time_ns)
    if isinstance(value, int):
        _settled(caller, value / 1e9)
        return value
    return _time_ns() + int(_shift(caller) * 1e9)


def _shift(caller: Caller) -> float:
    return caller.scope.state(_Shift).seconds if caller.scope.policy.serving else 0.0


def _settled(caller: Caller, seconds: float | None) -> float:
    if seconds is None:
        return _time() + _shift(caller)
    if caller.scope.policy.serving:
        caller.scope.state(_Shift).seconds = seconds - _time()
    return seconds


def _with_zone(seconds: float) -> str:
    local = _localtime(seconds)
    return f"{seconds!r} {local.tm_gmtoff} {local.tm_isdst} {local.tm_zone}"


def _local(caller: Caller) -> tuple[float, int, int, str]:
    """With the time zone, so that a replay on a machine in another one reads the same."""
    value = caller.draw("local", lambda: _with_zone(_time()))
    try:
        seconds, offset, is_dst, zone = str(value).split(" ", 3)
        return _settled(caller, float(seconds)), int(offset), int(is_dst), zone
    except ValueError:
        now = _settled(caller, None)
        local = _localtime(now)
        return now, local.tm_gmtoff, local.tm_isdst, local.tm_zone


def _local_struct(caller: Caller) -> time.struct_time:
    seconds, offset, is_dst, zone = _local(caller)
    return time.struct_time((*time.gmtime(seconds + offset)[:8], is_dst, zone, offset))


def _when_bare(now: Callable[..., Any], given: int = 0) -> Callable[..., Any]:
    """For a function that reads the clock only if its last argument is left out."""

    def call(caller: Caller, real: Any, *args: Any) -> Any:
        if len(args) > given and args[given:] != (None,):
            return real(*args)
        return now(caller, real, *args[:given])

    return call


_FUNCTIONS = {
    "time": _seconds,
    "time_ns": _nanoseconds,
    "gmtime": _when_bare(lambda caller, real: real(_seconds(caller))),
    "localtime": _when_bare(lambda caller, _: _local_struct(caller)),
    "ctime": _when_bare(lambda caller, _: time.asctime(_local_struct(caller))),
    "asctime": _when_bare(lambda caller, real: real(_local_struct(caller))),
    "strftime": _when_bare(lambda caller, real, *form: real(*form, _local_struct(caller)), 1),
}


def _now(caller: Caller, cls: Any, tz: dt.tzinfo | None = None) -> Any:
    if tz is not None:
        return cls.fromtimestamp(_seconds(caller), tz)
    seconds, offset, _, _ = _local(caller)
    moment = dt.datetime.fromtimestamp(seconds, dt.UTC) + dt.timedelta(seconds=offset)
    if not issubclass(cls, dt.datetime):
        return cls(moment.year, moment.month, moment.day)
    return cls.combine(moment.date(), moment.time())


def _utcnow(caller: Caller, cls: Any) -> Any:
    return _now(caller, cls, dt.UTC).replace(tzinfo=None)


def _set_in_type(cls: type, name: str, value: Any) -> None:
    """A subclass would break pickle and `type(x) is datetime`, so the real type is changed."""
    gc.get_referents(vars(cls))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def _replace_method(owner: type[dt.date], name: str, for_user: Callable[..., Any]) -> None:
    real = vars(owner)[name]

    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if caller := caller_at(sys._getframe().f_back):
            return for_user(caller, cls, *args, **kwargs)
        return real.__get__(None, cls)(*args, **kwargs)

    method.__name__, method.__qualname__ = name, f"{owner.__name__}.{name}"
    method.__doc__ = real.__doc__
    ours: Any = classmethod(method)
    _methods.append((owner, name, real, ours))
    _set_in_type(owner, name, ours)
    if getattr(owner, name).__func__ is not method or type(owner.today()) is not owner:
        raise TypeError(f"{owner.__name__}.{name} did not take")


def _put(*, real: bool) -> None:
    for stand_in in _stand_ins:
        setattr(stand_in.module, stand_in.name, stand_in.real if real else stand_in)
    for owner, name, original, ours in _methods:
        _set_in_type(owner, name, original if real else ours)


def _with_real_clock(wrapped: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
    """time-machine overwrites the C structures of these functions, and would crash on ours."""
    _put(real=True)
    try:
        return wrapped(*args, **kwargs)
    finally:
        _put(real=False)


def _make_room_for_time_machine(module: Any) -> None:
    for name in filter(partial(hasattr, module), ("patch", "unpatch", "patch_if_needed")):
        wrap(module, name, _with_real_clock)


def install() -> None:
    _stand_ins.extend(replace_functions(time, _FUNCTIONS))
    on_import("_time_machine", _make_room_for_time_machine)
    try:
        _replace_method(dt.datetime, "now", _now)
        _replace_method(dt.date, "today", _now)
        _replace_method(dt.datetime, "utcnow", _utcnow)
    except Exception as error:  # Python does not support this, so it is tested each time.
        while _methods:
            owner, name, original, _ = _methods.pop()
            _set_in_type(owner, name, original)
        faults.say_once(f"datetime.now and date.today are not recorded on this Python: {error}")

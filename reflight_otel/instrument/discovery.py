"""Finds the plain function behind each tool that a request declares."""

import gc
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType

from reflight_otel.capture.scope import Scope
from reflight_otel.capture.usercode import is_user_code, short_path
from reflight_otel.instrument import trampoline, watches
from reflight_otel.instrument.functions import catch, signature_of
from reflight_otel.instrument.watches import Watch
from reflight_otel.schemas.attributes import Capture

_REFERENCES_FOLLOWED = 4


@dataclass(slots=True)
class _Search:
    watch: Watch
    code: CodeType | None
    modules: int
    references: int = 0
    lasting: bool = False
    """The function is made once, and not by each call of another function."""
    still_there: Callable[[], bool] = bool
    """Whether its module still has it. A notebook's cell may have defined it anew."""

    def is_current(self) -> bool:
        """A closure made since the search shows as one more reference to its code."""
        if self.code is None:
            return self.watch.ready or self.modules == len(sys.modules)
        return self.lasting or self.references == sys.getrefcount(self.code)


class _SearchedInThisRun(set[str]):
    pass


class _Heap:
    was_frozen = False
    """Forking servers hide what they have loaded from the collector."""


_searches: dict[str, _Search] = {}
_lock = threading.RLock()


def watch(scope: Scope, names: Collection[str]) -> dict[str, Watch]:
    """Walks the whole heap, so it searches again only when the answer may have changed."""
    if not scope.settings.discover:
        return {name: Watch(name in watches.expected, certain=True) for name in names}
    with _lock:
        searched = scope.state(_SearchedInThisRun)
        if stale := {name for name in names if not _is_known(name, scope, name in searched)}:
            _search(stale)
        searched.update(names)
        return {name: _with_other_seams(name, _searches[name].watch) for name in names}


def _is_known(name: str, scope: Scope, searched_in_run: bool) -> bool:
    search = _searches.get(name)
    if search is None or not search.is_current():
        return False
    if searched_in_run or scope.one_of_many:
        return True
    unchanged = search.modules == len(sys.modules) and search.still_there()
    return unchanged and not scope.policy.serving


def _with_other_seams(name: str, found: Watch) -> Watch:
    if name not in watches.expected:
        return found
    return Watch(True, not found.rivals, found.signature, found.rivals)


def _search(names: set[str]) -> None:
    found = _definitions(names)
    if any(len(definitions) > 1 for definitions in found.values()):
        del found
        gc.collect()  # A rival may be garbage, left by an earlier definition.
        found = _definitions(names)
    for name in names:
        _searches[name] = _catch(name, list(found.pop(name, {}).values()))
    for name in names:
        if (search := _searches[name]).code:
            search.references = sys.getrefcount(search.code)


def _definitions(names: set[str]) -> dict[str, dict[int, list[FunctionType]]]:
    """By name and code: a closure is one definition, however many times it has been made."""
    found: dict[str, dict[int, list[FunctionType]]] = defaultdict(lambda: defaultdict(list))
    # By `__name__` first: reading `__code__` is an audited event, which is slow during a replay.
    for item in [item for item in _functions() if item.__name__ in names]:
        code = item.__code__
        if code.co_name in names and is_user_code(
            code.co_filename, item.__globals__.get("__name__")
        ):
            found[code.co_name][id(trampoline.original_code(item))].append(item)
    return found


def _functions() -> list[FunctionType]:
    functions = [item for item in gc.get_objects() if type(item) is FunctionType]
    _Heap.was_frozen = _Heap.was_frozen or gc.get_freeze_count() > 0  # Counting is a walk too.
    if _Heap.was_frozen:
        functions += _held_by_own_modules()
    return functions


def _held_by_own_modules() -> Iterator[FunctionType]:
    """Also those in classes, tables and decorators, as far as a few references lead."""
    level: list[object] = []
    for name, module in list(sys.modules.items()):
        members = vars(module) if isinstance(module, ModuleType) else {}
        if isinstance(file := members.get("__file__"), str) and is_user_code(file, name):
            level += list(members.values())
    seen: dict[int, object] = {}
    for _ in range(_REFERENCES_FOLLOWED):
        new = {id(item): item for item in level if gc.is_tracked(item) and id(item) not in seen}
        seen |= new
        yield from (item for item in new.values() if type(item) is FunctionType)
        level = [inner for item in new.values() for inner in _inside(item)]


def _inside(item: object) -> Iterable[object]:
    if type(item) is FunctionType:
        return item.__closure__ or ()
    return () if issubclass(type(item), ModuleType) else gc.get_referents(item)


def _catch(name: str, definitions: list[list[FunctionType]]) -> _Search:
    if len(definitions) != 1:
        codes = (functions[0].__code__ for functions in definitions)
        rivals = sorted(f"{short_path(code.co_filename)}:{code.co_firstlineno}" for code in codes)
        return _Search(Watch(False, rivals=tuple(rivals)), None, len(sys.modules))
    functions = definitions[0]
    code = trampoline.original_code(functions[0])
    handler = trampoline.handler_of(code)
    for function in functions:
        if handler:
            trampoline.reroute(function, handler)
        elif function not in watches.decorated:
            catch(function, name, Capture.DISCOVERED)
    found = Watch(True, signature=signature_of(functions[0]))
    if "<locals>" in code.co_qualname:
        return _Search(found, code, len(sys.modules))
    home, top = functions[0].__globals__, code.co_qualname.partition(".")[0]
    held = home.get(top)
    return _Search(found, code, len(sys.modules), 0, True, lambda: home.get(top) is held)

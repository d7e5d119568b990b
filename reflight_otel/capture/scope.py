"""Which run the calling code belongs to."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from reflight_otel.capture.lanes import Lane, current_lane
from reflight_otel.capture.policy import Call, Policy, Ticket
from reflight_otel.capture.settings import Settings
from reflight_otel.capture.usercode import calling_site
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.span import Attributes

T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Scope:
    policy: Policy
    settings: Settings
    root: Lane = field(default_factory=Lane)
    within: str | None = None
    """The span id of the tool call that is running."""
    tool: str | None = None
    """That tool's name."""
    one_of_many: bool = False
    """A server's request, which must not repeat costly preparation."""
    shared: dict[type[Any], Any] = field(default_factory=dict)
    """What the seams keep for the whole run."""

    @property
    def lane(self) -> Lane:
        return current_lane(self.root)

    def site(self) -> str | None:
        """The user's line on the stack; failing that, the one that started this thread or task."""
        return calling_site() or self.lane.site

    def spawn(self, kind: str) -> Lane:
        parent = self.lane
        lane = parent.spawn(kind)
        lane.site = calling_site() or parent.site
        return lane

    def state(self, kind: type[T]) -> T:
        """The run's one instance of `kind`."""
        found: T = (
            self.shared[kind] if kind in self.shared else self.shared.setdefault(kind, kind())
        )
        return found

    def call(self, kind: Kind, name: str, body: bytes, attributes: Attributes) -> Call:
        lane = self.lane
        lane.calls += 1
        return Call(
            kind=kind,
            name=name,
            body=body,
            attributes=attributes,
            lane=lane,
            within=self.within,
            site=calling_site() or lane.site,
        )

    def inside(self, tool: str, ticket: Ticket) -> "Scope":
        """The scope of a tool's body. A replay skips the body, so its lanes count apart."""
        within = ticket.span_id or self.within
        return replace(self, root=Lane(ticket.label), within=within, tool=tool)


class _Process:
    """The scope of code that is in no other: the script's run, if there is one."""

    scope: Scope | None = None


_UNSET: Any = object()
_scope: ContextVar[Scope | None] = ContextVar("reflight_scope", default=_UNSET)


def current() -> Scope | None:
    scope = _scope.get()
    return _Process.scope if scope is _UNSET else scope


def process_scope() -> Scope | None:
    return _Process.scope


def set_process_scope(scope: Scope | None) -> None:
    _Process.scope = scope


def enter(scope: Scope | None) -> Callable[[], None]:
    """Make `scope` current, until the returned function is called. None: nothing is observed."""
    before = _scope.get()
    _scope.set(scope)

    def leave() -> None:
        # Not `reset`, which raises when a generator is closed from another task.
        if _scope.get() is scope:
            _scope.set(before)

    return leave


@contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
    leave = enter(scope)
    try:
        yield
    finally:
        leave()


def outside_any_run() -> AbstractContextManager[None]:
    """As code is before any run begins: in the script's run, if there is one."""
    return entered(_UNSET)

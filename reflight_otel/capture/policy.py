"""What a seam says to whoever is in charge: a recorder, a replay or a fork."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NoReturn, Protocol, TypeAlias

from reflight_otel.capture.flow import Flow
from reflight_otel.capture.lanes import Lane
from reflight_otel.schemas.attributes import Kind, Outcome
from reflight_otel.schemas.errors import ReplayDivergence
from reflight_otel.schemas.span import Attributes


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """A request, in terms that no library owns."""

    kind: Kind
    name: str
    body: bytes
    attributes: Attributes = field(default_factory=dict)
    lane: Lane
    within: str | None = None
    """The span id of the tool call that is running."""
    site: str | None = None


@dataclass(frozen=True, slots=True)
class Opened:
    """An HTTP response's status and headers have arrived."""

    attributes: Attributes


@dataclass(frozen=True, slots=True)
class Ended:
    outcome: Outcome = Outcome.COMPLETE
    response: bytes = b""
    """The whole answer, where it did not come in chunks."""
    error: bytes = b""
    attributes: Attributes = field(default_factory=dict)


Delivery: TypeAlias = Opened | bytes | Ended
"""An answer reaches the program as `Opened` (HTTP only), any number of chunks, then `Ended`."""


class Ticket:
    """One call in progress. This base lets the call happen and keeps nothing."""

    served = False
    """True: take the answer from `next`. False: make the real call, and `report` its answer."""
    span_id: str | None = None
    label = ""
    """The same for this call when recorded and when replayed."""

    async def next(self, flow: Flow) -> Delivery:
        raise NotImplementedError

    def report(self, delivery: Delivery) -> None:
        """Of a served call, report only an `Ended` that the program itself caused."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Escape:
    """The program reaches the world by a path that is not recorded."""

    kind: Literal["network", "subprocess", "tool", "file", "database"]
    target: str
    """A `host:port`, a program's or a tool's name, or a path."""
    site: str | None
    detail: str | None = None
    aliases: tuple[str, ...] = ()
    """Other names of the target, such as an address's host names, or a database's whole path."""


@dataclass(frozen=True, slots=True)
class DrawSite:
    """Where the user's code reads the clock or draws a value, in terms that outlast an edit."""

    source: str
    """Such as `time` or `uuid`."""
    function: str
    line: str
    """A hash of the line's text."""
    file: str = field(compare=False)
    caller: str = field(default="", compare=False)
    """A hash of the line that called the function, since a helper serves many purposes."""

    def place(self, lane: Lane) -> str:
        return f"{lane.path}@{self.caller}" if self.caller else lane.path


Drawn: TypeAlias = int | float | str


class Policy(Protocol):
    async def begin(self, call: Call, flow: Flow) -> Ticket: ...

    def infer(self, call: Call, ended: Ended) -> None:
        """Take note of a tool call that shows only in the conversation."""

    def draw(self, site: DrawSite, lane: Lane, take: Callable[[], Drawn]) -> Drawn | None:
        """The value to use, or None when this draw is not kept, as in a hot loop."""

    def escape(self, escape: Escape) -> None:
        """Called before the escape happens. Raises to prevent it."""

    def note(self, message: str) -> None:
        """Warn the user, once."""

    def fail(self, message: str) -> None:
        """A seam cannot do its work. A recording goes on; a replay raises."""

    def set_final_text(self, text: str) -> None: ...

    @property
    def serving(self) -> bool:
        """Whether answers come from a recording now, so that nothing needs waiting or starting."""

    @property
    def offline(self) -> bool:
        """Whether this is a replay, in which nothing may be sent."""

    @property
    def may_go_live(self) -> bool:
        """Whether any call may yet be made for real."""


def cannot_serve(policy: Policy, message: str) -> NoReturn:
    """Stop a replay whose recorded answer cannot be handed to the program."""
    policy.fail(message)
    raise ReplayDivergence(message)  # A fork that has gone live meanwhile does not raise.

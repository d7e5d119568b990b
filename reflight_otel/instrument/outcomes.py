"""Between a call's ending as Python has it, and as a recording does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reflight_otel.capture import codec, faults
from reflight_otel.capture.flow import is_cancellation
from reflight_otel.capture.policy import Ended, cannot_serve
from reflight_otel.capture.scope import Scope
from reflight_otel.schemas.attributes import Outcome


@contextmanager
def shielded(scope: Scope) -> Iterator[None]:
    """A bug of ours in this block leaves the agent alone, and stops a replay."""
    try:
        yield
    except Exception as error:
        scope.policy.fail(faults.describe(error))


def ended_by(error: BaseException) -> Ended:
    if is_cancellation(error):
        return Ended(Outcome.CANCELLED)
    return Ended(Outcome.ERROR, error=codec.encode(error).data)


def rebuild(scope: Scope, data: bytes) -> Any:
    try:
        return codec.decode(data, lambda message: cannot_serve(scope.policy, message))
    except codec.CodecError as error:
        problem = f"a recorded value cannot be rebuilt: {error}"
    cannot_serve(scope.policy, problem)


def raise_if_error(scope: Scope, ended: Ended) -> None:
    if ended.outcome in (Outcome.ERROR, Outcome.SIGNAL):
        error = rebuild(scope, ended.error)
        if not issubclass(type(error), BaseException):
            cannot_serve(scope.policy, "a recorded error is not an exception")
        raise error

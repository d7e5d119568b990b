"""`checkpoint()`"""

from typing import Any

from reflight_otel.capture import codec
from reflight_otel.capture.flow import BLOCKING, run_blocking
from reflight_otel.capture.policy import Ended
from reflight_otel.capture.scope import Scope, current
from reflight_otel.schemas.attributes import Kind


def checkpoint(label: str, state: Any) -> None:
    """Record some state of the agent. A replay diverges here, with a diff, if it is not the same.

    Outside a run this does nothing.
    """
    if scope := current():
        run_blocking(_check(scope, str(label), state))


async def _check(scope: Scope, label: str, state: Any) -> None:
    encoded = codec.encode(state, for_matching=True)
    ticket = await scope.policy.begin(
        scope.call(Kind.CHECKPOINT, label, encoded.data, {}), BLOCKING
    )
    if ticket.served:
        await ticket.next(BLOCKING)
    else:
        ticket.report(Ended())
    if encoded.lossy:
        types = ", ".join(encoded.lossy)
        scope.policy.note(
            f"checkpoint {label} cannot see inside {types}, and does not compare that."
        )

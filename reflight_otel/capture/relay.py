"""An answer that the program is handed without a real call, and that is recorded as if it were."""

from reflight_otel.capture.flow import Flow
from reflight_otel.capture.policy import Delivery, Ticket


class Given(Ticket):
    """Serves one fixed answer."""

    served = True

    def __init__(self, *deliveries: Delivery) -> None:
        self._deliveries = iter(deliveries)

    async def next(self, flow: Flow) -> Delivery:
        return next(self._deliveries)


class Relay(Ticket):
    """Passes everything about a call both to its source, which may serve it, and to a recorder."""

    def __init__(self, source: Ticket, recorded: Ticket) -> None:
        self.served = source.served
        self.span_id = recorded.span_id
        self.label = recorded.label
        self._source = source
        self._recorded = recorded

    async def next(self, flow: Flow) -> Delivery:
        delivery = await self._source.next(flow)
        self._recorded.report(delivery)
        return delivery

    def report(self, delivery: Delivery) -> None:
        self._source.report(delivery)
        self._recorded.report(delivery)

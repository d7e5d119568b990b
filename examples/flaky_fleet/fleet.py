"""Works through ten orders, as a queue's worker would, and records each as a run."""

from agent import handle

from reflight_otel import recording

for order in range(1040, 1050):
    try:
        with recording(f"order-{order}", agent="refunds", task="Refund an order."):
            print(handle(order))
    except RuntimeError as error:
        print(f"Order {order} failed: {error}")

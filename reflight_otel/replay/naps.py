"""The pause between two looks at the board, which a task on the same event loop can cut short."""

import asyncio

from reflight_otel.capture.flow import Flow, running_loop


class Naps:
    def __init__(self) -> None:
        self._sleepers: dict[int, asyncio.Future[None]] = {}

    def __bool__(self) -> bool:
        return bool(self._sleepers)

    async def take(self, event: int, seconds: float, flow: Flow) -> None:
        loop = running_loop()
        if flow.blocks or loop is None:
            await flow.sleep(seconds)
            return
        woken = self._sleepers[event] = loop.create_future()
        timer = loop.call_later(seconds, lambda: None if woken.done() else woken.set_result(None))
        try:
            await woken
        finally:
            timer.cancel()
            self._sleepers.pop(event, None)

    def wake(self, event: int, *, at_once: bool) -> None:
        """`at_once` runs the sleeper before whatever else the loop has ready.

        When two answers arrived together, the second was handled before anything that the first
        set off, and a call made by that may depend on both.
        """
        woken = self._sleepers.get(event)
        if woken is None or woken.get_loop() is not running_loop():
            return
        if not woken.done():
            woken.set_result(None)
        ready = getattr(woken.get_loop(), "_ready", None)
        if at_once and ready:
            handles = [handle for handle in list(ready) if _wakes(handle, woken)]
            for handle in handles:
                ready.remove(handle)
                ready.appendleft(handle)


def _wakes(handle: asyncio.Handle, future: asyncio.Future[None]) -> bool:
    return bool(handle._args) and handle._args[0] is future

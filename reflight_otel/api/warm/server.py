"""The warm Python. It is the real command, held in its start-up hook, and it forks there.

Each fork returns from the hook, so the interpreter itself runs the program: `__main__`, `sys.path`,
tracebacks and the exit status are those of a fresh start.
"""

import atexit
import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from reflight_otel.api import exits
from reflight_otel.api.warm import forked
from reflight_otel.api.warm.channel import Channel
from reflight_otel.api.warm.lessons import Lesson
from reflight_otel.api.warm.preload import Preloader, Unfit
from reflight_otel.capture import usercode
from reflight_otel.instrument import seams

_FROM_A_TERMINAL = (signal.SIGINT, signal.SIGQUIT)


def serve(descriptor: int) -> None:
    """Returns only in a fork."""
    os.set_inheritable(descriptor, False)
    channel, libraries = Channel(socket.socket(fileno=descriptor)), Preloader()
    handlers = {number: signal.signal(number, lambda *_: None) for number in _FROM_A_TERMINAL}
    atexit.register(forked.spare_the_libraries)  # First, so that it runs last.
    exits.install()
    seams.install()
    with suppress(EOFError, OSError):
        while True:
            message, streams = channel.receive()
            if "lesson" in message:
                usercode.claim_packages(message["packages"])
                channel.send(_study(libraries, Lesson(**message["lesson"])))
            elif pid := os.fork():
                for stream in streams:
                    os.close(stream)
                channel.send(pid)
                channel.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            else:
                break
        channel.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        forked.become(streams, **message)
        return
    exits.leave_now(2)


def _study(libraries: Preloader, lesson: Lesson) -> dict[str, Any]:
    gc.disable()
    try:
        libraries.study(lesson)
    except Unfit as reason:
        return {"unfit": str(reason)}
    sys.stdout.flush()
    sys.stderr.flush()
    forked.note_shared_modules()
    gc.freeze()  # A collection in a fork would copy every page that it looked at.
    gc.enable()
    return {
        "read": sorted(libraries.read),
        "read_folder": libraries.read_folder,
        "packages": sorted(libraries.packages),
    }

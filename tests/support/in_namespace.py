"""Runs a server in a network namespace that has only loopback, and relays connections to it.

    unshare --map-root-user --net python in_namespace.py FD:PORT,FD:PORT COMMAND...

Each FD is a listening socket from outside, and PORT is where its connections go inside.
"""

import fcntl
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def in_thread(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def pump(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def relay(outer, port):
    with outer, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as inner:
        back = in_thread(pump, inner, outer)
        pump(outer, inner)
        back.join()


def accept(listener, port):
    while True:
        in_thread(relay, listener.accept()[0], port)


def end_with_the_tests(server):
    sys.stdin.read()
    server.kill()


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    for pair in sys.argv[1].split(","):
        descriptor, inner_port = map(int, pair.split(":"))
        in_thread(accept, socket.socket(fileno=descriptor), inner_port)
    process = subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL)
    in_thread(end_with_the_tests, process)
    process.wait()

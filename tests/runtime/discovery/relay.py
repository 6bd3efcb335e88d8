"""A TCP relay that lacks the cluster token, and records all that it passes on."""

import contextlib
import socket
import threading

from splitserve.config.network import Address


class Relay:
    """`alter(data, offset, is_from_caller)` gives what to pass on in place of `data`."""

    def __init__(self, target, at=("127.0.0.1", 0), alter=lambda data, *_: data):
        self._target, self._alter = tuple(target), alter
        self._listener = socket.create_server(tuple(at))
        self.address = Address(*self._listener.getsockname())
        self.streams = []  # one for each direction of each connection
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def recording(self):
        return b"".join(self.streams)

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[caller], daemon=True).start()

    def _join(self, caller):
        with caller, contextlib.suppress(OSError), socket.create_connection(self._target) as other:
            back = threading.Thread(target=self._pass, args=(other, caller, False), daemon=True)
            back.start()
            self._pass(caller, other, True)
            back.join()

    def _pass(self, source, sink, is_from_caller):
        self.streams.append(seen := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                offset = len(seen)
                seen += data
                sink.sendall(self._alter(data, offset, is_from_caller))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)


def flipping(position, *, from_caller):
    """An `alter` that changes the lowest bit of one byte of one direction."""

    def alter(data, offset, is_from_caller):
        changed = bytearray(data)
        if is_from_caller == from_caller and offset <= position < offset + len(data):
            changed[position - offset] ^= 1
        return changed

    return alter

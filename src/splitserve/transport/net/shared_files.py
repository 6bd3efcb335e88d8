"""Files in memory that one process makes, and others on the machine then get by name.

The name is an abstract Unix socket. Whoever binds it makes the file, and callers wait for that.
Each caller is given the file and the listening socket too, and answers callers in its turn. So the
name lasts exactly as long as some process holds the file, and a kill leaves nothing behind. If the
maker dies half-way, the name is free again and a caller takes over.
"""

import contextlib
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import BinaryIO

from splitserve.protocol.handshake import token_mac
from splitserve.transport.net.sockets import PeerConnection, listen_local

logger = logging.getLogger("splitserve")

SILENCE_S = 20.0  # a maker's imports may hold its interpreter for seconds
_HEARTBEAT_S = 1.0
_EXCHANGE_S = 2.0
_RETRY_S = 0.05
_TRIES = 20
_MAX_WAITING = 256


class SharedFile:
    """Holds a file and a line of text about it, and gives both to callers that know the token."""

    file: BinaryIO
    label: str

    def __init__(self, listener: socket.socket | None, token: str) -> None:
        self._token = token
        self._is_offered = self._is_closed = False
        self._wake, self._woken = socket.socketpair()
        self._server: threading.Thread | None = None
        if listener:
            listener.setblocking(False)  # every holder is woken, and one gets the caller
            self._server = threading.Thread(
                target=self._serve, args=(listener,), name="share", daemon=True
            )
            self._server.start()

    def offer(self, file: BinaryIO, label: str) -> None:
        self.file, self.label, self._is_offered = file, label, True
        self._wake.send(b"\0")

    def close(self) -> None:
        """Other holders go on."""
        self._is_closed = True
        self._wake.send(b"\0")
        if self._server:
            self._server.join()
        self._wake.close()
        self._woken.close()
        if self._is_offered:
            self.file.close()

    def _serve(self, listener: socket.socket) -> None:
        events = select.poll()
        for each in (listener, self._woken):
            events.register(each, select.POLLIN)
        waiting: list[PeerConnection] = []
        with listener:
            while not self._is_closed:
                ready = dict(events.poll(_HEARTBEAT_S * 1000 if waiting else None))
                if self._woken.fileno() in ready:
                    self._woken.recv(1)
                elif ready and (caller := self._accept(listener)):
                    waiting.append(caller)
                waiting = [caller for caller in waiting if self._answer(caller, listener)]
                while len(waiting) > _MAX_WAITING:
                    waiting.pop().close()
        for caller in waiting:
            caller.close()

    def _accept(self, listener: socket.socket) -> PeerConnection | None:
        try:
            caller = PeerConnection(listener.accept()[0], time.monotonic() + _EXCHANGE_S)
        except BlockingIOError:
            return None
        except OSError:  # out of descriptors
            time.sleep(_RETRY_S)
            return None
        try:
            caller.challenge(self._token)
        except OSError:
            caller.close()
            return None
        return caller

    def _answer(self, caller: PeerConnection, listener: socket.socket) -> bool:
        """Whether it is still waiting."""
        caller.deadline = time.monotonic() + _EXCHANGE_S
        with contextlib.suppress(OSError):
            if not self._is_offered:
                caller.send_value(None)
                return True
            caller.send_value(self.label)
            caller.send_fd(self.file.fileno())
            caller.send_fd(listener.fileno())
        caller.close()
        return False


def name_for(key: bytes, token: str) -> str:
    """Deployments with different tokens get different names."""
    return "splitserve-" + token_mac(token, b"shared file", key)[:16].hex()


def fetch(name: str, token: str) -> SharedFile:
    """Waits while it is being made. Raises `OSError` if nobody has it, or its maker fails."""
    connection = PeerConnection.dial(name, token, time.monotonic() + SILENCE_S)
    with contextlib.closing(connection), contextlib.ExitStack() as on_failure:
        while (label := connection.read_value(str | None)) is None:
            connection.deadline = time.monotonic() + SILENCE_S
        file = on_failure.enter_context(open(connection.read_fd(), "rb"))
        listener = socket.socket(fileno=connection.read_fd())
        on_failure.pop_all()
    for each in (file, listener):
        os.set_inheritable(each.fileno(), False)
    shared = SharedFile(listener, token)
    shared.offer(file, label)
    return shared


def fetch_or_make(name: str, token: str, make: Callable[[], tuple[BinaryIO, str]]) -> SharedFile:
    """`make` returns a file and its label."""
    listener, last_error = None, None
    for _ in range(_TRIES):
        with contextlib.suppress(OSError):  # another process has the name
            listener = listen_local(name)[0]
            break
        try:
            return fetch(name, token)
        except OSError as error:
            last_error = error
        if isinstance(last_error, TimeoutError):
            break
        time.sleep(_RETRY_S)
    if listener is None:
        logger.warning("making a private copy, since the shared one can't be had: %s", last_error)
    shared = SharedFile(listener, token)
    try:
        shared.offer(*make())
    except BaseException:
        shared.close()
        raise
    return shared

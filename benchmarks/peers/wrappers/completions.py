"""Streamed /v1/completions for an engine that is only a library.

One thread polls the sockets between the engine's steps. A second thread would contend for the
interpreter's lock, and the peer would be charged for our wrapper.
"""

import http.client
import json
import selectors
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from tokenizers import Tokenizer


class PeerEngine(Protocol):
    """Decodes greedily, and ignores the end-of-text token."""

    def add(self, key: int, prompt: list[int], max_tokens: int) -> None: ...

    def step(self) -> Iterable[tuple[int, int]]:
        """Each new token, after its request's key."""

    def drop(self, key: int) -> None:
        """The request is complete, or its client has left."""


@dataclass
class _OpenStream:
    client: socket.socket
    prompt_tokens: int
    max_tokens: int
    sent: int = 0


class CompletionsServer:
    def __init__(self, engine: PeerEngine, tokenizer_file: str, version: Mapping[str, str]) -> None:
        self._engine = engine
        self._tokenizer = Tokenizer.from_file(tokenizer_file)
        self._pages = {"/version": version, "/v1/models": {"data": [{"id": "model"}]}}
        self._streams: dict[int, _OpenStream] = {}
        self._keys = count()
        self._selector = selectors.DefaultSelector()

    def serve(self, listener: socket.socket) -> None:
        self._selector.register(listener, selectors.EVENT_READ)
        while True:
            self._poll(listener)
            if self._streams:
                for key, token in list(self._engine.step()):
                    self._send(key, token)

    def _poll(self, listener: socket.socket) -> None:
        while ready := self._selector.select(0 if self._streams else None):
            for event, _ in ready:
                if event.fileobj is listener:
                    client, _ = listener.accept()
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    self._selector.register(client, selectors.EVENT_READ)
                elif event.data is None:
                    self._answer(event.fileobj)
                else:  # a stream's client has nothing more to say, so it has left
                    self._end(event.data)

    def _answer(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        try:
            with client.makefile("rb") as reader:
                _, path, _ = reader.readline().decode().split()
                body = reader.read(int(http.client.parse_headers(reader)["content-length"] or 0))
            if not body:
                page = json.dumps(self._pages.get(path, {})).encode()
                client.sendall(_head("application/json") + _chunk(page) + _chunk(b""))
                client.close()
                return
            request = json.loads(body)
            client.sendall(_head("text/event-stream"))
        except (OSError, ValueError):  # it left in mid-request
            client.close()
            return
        key = next(self._keys)
        self._engine.add(key, request["prompt"], request["max_tokens"])
        self._streams[key] = _OpenStream(client, len(request["prompt"]), request["max_tokens"])
        self._selector.register(client, selectors.EVENT_READ, key)

    def _send(self, key: int, token: int) -> None:
        if (stream := self._streams.get(key)) is None:
            return
        stream.sent += 1
        is_last = stream.sent == stream.max_tokens
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        reason = "length" if is_last else None
        choice = {"index": 0, "text": text, "token_ids": [token], "finish_reason": reason}
        data = _event({"choices": [choice]})
        if is_last:
            usage = {"prompt_tokens": stream.prompt_tokens, "completion_tokens": stream.sent}
            data += _event({"choices": [], "usage": usage})
            data += _chunk(b"data: [DONE]\n\n") + _chunk(b"")
        try:
            stream.client.sendall(data)
        except OSError:
            is_last = True
        if is_last:
            self._end(key)

    def _end(self, key: int) -> None:
        client = self._streams.pop(key).client
        self._selector.unregister(client)
        client.close()
        self._engine.drop(key)


def _head(content_type: str) -> bytes:
    return (
        f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\n"
        "Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
    ).encode()


def _event(fields: Mapping[str, object]) -> bytes:
    return _chunk(f"data: {json.dumps(fields)}\n\n".encode())


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)

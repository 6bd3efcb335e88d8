"""Somebody else's OpenAI-compatible server on loopback, with whatever quirks a test gives it."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\r\n\r\n"


def event(text="", finish=None):
    return data(choices=[{"text": text, "finish_reason": finish}])


def data(**fields):
    return b"data: %b\r\n\r\n" % json.dumps(fields).encode()


def prompt_length(body):
    """A text gets two tokens a word, and a chat five more."""
    if "messages" in body:
        return 5 + 2 * len(body["messages"][0]["content"].split())
    prompt = body["prompt"]
    return 2 * len(prompt.split()) if isinstance(prompt, str) else len(prompt)


def tokens(body, count=None):
    count = count or body["max_tokens"]
    chat = data(choices=[{"delta": {"content": "a"}}])
    yield from [chat if "messages" in body else event("a")] * count
    yield event(finish="length")
    yield data(choices=[], usage={"prompt_tokens": prompt_length(body), "completion_tokens": count})
    yield DONE


class OtherServer(ThreadingHTTPServer):
    """`answer(body)` gives the pieces of a stream, or a status and a message."""

    request_queue_size = 256

    def __init__(self, answer=tokens, tls=None, max_model_len=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.max_model_len, self.bodies = answer, max_model_len, []
        self.closing = threading.Event()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        card = {"id": "theirs", "max_model_len": self.server.max_model_len}
        self._reply(200, [json.dumps({"data": [card]}).encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        answer = self.server.answer(body)
        if isinstance(answer, tuple):
            self._reply(answer[0], [json.dumps({"error": {"message": answer[1]}}).encode()])
        else:
            self._reply(200, answer)

    def _reply(self, status, pieces):
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)

    def log_message(self, *arguments):
        pass

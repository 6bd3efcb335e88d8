"""`StructuredOutputsParams` to a grammar that is known to compile. Safe to use from any thread."""

import contextlib
import queue
import signal
import socket
import subprocess
import sys
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import msgspec

from splitserve.errors import OverloadedError, WorkerError
from splitserve.frontend.structured import check_process
from splitserve.frontend.structured.check_process import GrammarCheckResult, receive, send
from splitserve.frontend.structured.params import StructuredOutputsParams, refuse_grammar
from splitserve.protocol.request import Grammar, TokenizerInfo
from splitserve.runtime.shutdown import shielding_children

MAX_COMPILE_S = 2.0  # of processor time, so that a busy machine refuses nothing more
MAX_CONCURRENT_COMPILES = 2
_TIMEOUT_S = 60.0
_CACHE_SIZE = 128


def pack_tokenizer_info(
    tokenizer_json: str, size: int, end_token_ids: tuple[int, ...]
) -> TokenizerInfo:
    packed = zlib.compress(_lossless(tokenizer_json), 1)
    digest = blake2b(repr((size, end_token_ids)).encode() + packed, digest_size=16).hexdigest()
    return TokenizerInfo(digest, size, end_token_ids, packed)


def _lossless(tokenizer_json: str) -> bytes:
    """The tokenizer without the steps that change a text, such as adding a space before it.

    llguidance encodes the text that a grammar forces, from the middle of an output, and fails if
    the tokens spell anything else.
    """
    parts: dict[str, Any] = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    normalizer, splitter, added = (
        msgspec.json.decode(parts[name]) for name in ("normalizer", "pre_tokenizer", "added_tokens")
    )
    spaces = [s for s in _steps(normalizer, "normalizers") if s.get("pattern") == {"String": " "}]
    for step in _steps(splitter, "pretokenizers"):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    return msgspec.json.encode(
        parts
        | {
            "normalizer": {"type": "Sequence", "normalizers": spaces},
            "pre_tokenizer": splitter,
            "added_tokens": [token | {"lstrip": False, "rstrip": False} for token in added],
        }
    )


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    return [each for part in step[key] for each in _steps(part, key)] if key in step else [step]


class GrammarCompiler:
    """Starts no process until the first grammar."""

    def __init__(self, make_tokenizer_info: Callable[[], TokenizerInfo]) -> None:
        self._make_tokenizer_info = make_tokenizer_info
        self._tokenizer_info: TokenizerInfo | None = None
        self._tokenizer_lock = threading.Lock()
        self._cache_lock = threading.Lock()
        self._grammars: OrderedDict[StructuredOutputsParams, Grammar] = OrderedDict()
        self._processes = [_CheckProcess() for _ in range(MAX_CONCURRENT_COMPILES)]
        # The one that was used last is most likely to be running.
        self._idle: queue.LifoQueue[_CheckProcess] = queue.LifoQueue()
        for process in self._processes:
            self._idle.put(process)

    def cached(self, params: StructuredOutputsParams) -> Grammar | None:
        with self._cache_lock:
            if params in self._grammars:
                self._grammars.move_to_end(params)
            return self._grammars.get(params)

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        """Blocks."""
        if grammar := self.cached(params):
            return grammar
        with self._tokenizer_lock:
            tokenizer_info = self._tokenizer_info = (
                self._tokenizer_info or self._make_tokenizer_info()
            )
        if not tokenizer_info.end_token_ids:
            refuse_grammar("the model has no end-of-sequence token, so a grammar could never end")
        try:
            process = self._idle.get(timeout=_TIMEOUT_S)
        except queue.Empty:
            raise OverloadedError("too many grammars wait to compile; try again later") from None
        try:
            grammar = Grammar(process.run(tokenizer_info, params), tokenizer_info)
        finally:
            self._idle.put(process)
        with self._cache_lock:
            self._grammars[params] = grammar
            if len(self._grammars) > _CACHE_SIZE:
                self._grammars.popitem(last=False)
        return grammar

    def close(self) -> None:
        for process in self._processes:
            process.close()


class _CheckProcess:
    """One `check_process`, started when it is needed and again after it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._lock = threading.RLock()

    def run(self, tokenizer_info: TokenizerInfo, params: StructuredOutputsParams) -> str:
        if self._process is None or self._process.poll() is not None:
            self._start(tokenizer_info)
        result = self._ask((params, MAX_COMPILE_S))
        if isinstance(result, GrammarCheckResult):
            return result.source if result.error is None else refuse_grammar(result.error)
        if result == -signal.SIGPROF:
            refuse_grammar(f"it takes over {MAX_COMPILE_S:g} s to compile; simplify it")
        if result in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS):
            refuse_grammar("it is too large or too deeply nested to compile; simplify it")
        raise WorkerError("the process that compiles grammars was stopped; try again")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _start(self, tokenizer_info: TokenizerInfo) -> None:
        with self._lock:
            self._stop()
            if self._is_closed:
                raise WorkerError("the deployment has been closed")
            ours, theirs = socket.socketpair()
            with ours, theirs, shielding_children():
                ours.settimeout(_TIMEOUT_S)
                self._stream = ours.makefile("rwb")  # it keeps the socket open
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", check_process.__name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # `run` reports a crash as a refused grammar
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        result = self._ask(tokenizer_info)
        if not isinstance(result, GrammarCheckResult):
            raise WorkerError("the process that compiles grammars did not start; check llguidance")
        if result.error is not None:
            self._stop()
            refuse_grammar(f"llguidance can't use this model's tokenizer: {result.error}")

    def _ask(self, question: object) -> GrammarCheckResult | int | None:
        """If there is no result, how the process ended."""
        try:
            send(self._stream, question)
            return receive(self._stream, GrammarCheckResult)
        except (EOFError, OSError, ValueError):
            return self._stop()
        except BaseException:  # its late answer would be taken for the next question's
            self._stop()
            raise

    def _stop(self) -> int | None:
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return None
            process.kill()
            status = process.wait()
            with contextlib.suppress(OSError):
                self._stream.close()
            return status

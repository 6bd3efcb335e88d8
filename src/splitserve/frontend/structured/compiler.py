"""`StructuredOutputsParams` to a grammar that is known to compile. Safe to use from any thread."""

import contextlib
import json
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
from splitserve.frontend.structured.check_process import Form, Specification, Verdict, receive, send
from splitserve.frontend.structured.params import StructuredOutputsParams, refuse_grammar
from splitserve.protocol.request import Grammar, TokenizerInfo
from splitserve.runtime.shutdown import shielding_children

MAX_COMPILE_S = 2.0  # of processor time, so that a busy machine refuses nothing more
AT_ONCE = 2
_PATIENCE_S = 60.0
_REMEMBERED = 128
_TEXT_FORMS: tuple[Form, ...] = ("json", "regex", "grammar", "lark")


def pack_lexicon(tokenizer_json: str, size: int, end_token_ids: tuple[int, ...]) -> TokenizerInfo:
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
    """It costs nothing until the first grammar."""

    def __init__(self, make_lexicon: Callable[[], TokenizerInfo]) -> None:
        self._make_lexicon = make_lexicon
        self._lexicon: TokenizerInfo | None = None
        self._packing = threading.Lock()
        self._remembering = threading.Lock()
        self._grammars: OrderedDict[StructuredOutputsParams, Grammar] = OrderedDict()
        self._trials = [_Trial() for _ in range(AT_ONCE)]
        # The one that was used last is the likeliest to have a process.
        self._idle: queue.LifoQueue[_Trial] = queue.LifoQueue()
        for trial in self._trials:
            self._idle.put(trial)

    def recall(self, params: StructuredOutputsParams) -> Grammar | None:
        with self._remembering:
            if params in self._grammars:
                self._grammars.move_to_end(params)
            return self._grammars.get(params)

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        """Blocks."""
        if grammar := self.recall(params):
            return grammar
        with self._packing:
            tokenizer_info = self._lexicon = self._lexicon or self._make_lexicon()
        if not tokenizer_info.end_token_ids:
            refuse_grammar("the model has no end-of-sequence token, so a grammar could never end")
        try:
            trial = self._idle.get(timeout=_PATIENCE_S)
        except queue.Empty:
            raise OverloadedError("too many grammars wait to compile; try again later") from None
        try:
            grammar = Grammar(trial.run(tokenizer_info, _specification(params)), tokenizer_info)
        finally:
            self._idle.put(trial)
        with self._remembering:
            self._grammars[params] = grammar
            if len(self._grammars) > _REMEMBERED:
                self._grammars.popitem(last=False)
        return grammar

    def close(self) -> None:
        for trial in self._trials:
            trial.close()


class _Trial:
    """One `grammar_trial` process, started when it is needed and again after it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._lifetime = threading.RLock()

    def run(self, tokenizer_info: TokenizerInfo, specification: Specification) -> str:
        if self._process is None or self._process.poll() is not None:
            self._start(tokenizer_info)
        verdict = self._ask(specification)
        if isinstance(verdict, Verdict):
            return verdict.source if verdict.error is None else refuse_grammar(verdict.error)
        if verdict == -signal.SIGPROF:
            refuse_grammar(f"it takes over {specification.limit_s:g} s to compile; simplify it")
        if verdict in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS):
            refuse_grammar("it is too large or too deeply nested to compile; simplify it")
        raise WorkerError("the process that compiles grammars was stopped; try again")

    def close(self) -> None:
        with self._lifetime:
            self._is_closed = True
            self._stop()

    def _start(self, tokenizer_info: TokenizerInfo) -> None:
        with self._lifetime:
            self._stop()
            if self._is_closed:
                raise WorkerError("the deployment has been closed")
            ours, theirs = socket.socketpair()
            with ours, theirs, shielding_children():
                ours.settimeout(_PATIENCE_S)
                self._stream = ours.makefile("rwb")  # it keeps the socket open
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", check_process.__name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # a crash is an answer here, not news
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        verdict = self._ask(tokenizer_info)
        if not isinstance(verdict, Verdict):
            raise WorkerError("the process that compiles grammars did not start; check llguidance")
        if verdict.error is not None:
            self._stop()
            refuse_grammar(f"llguidance can't use this model's tokenizer: {verdict.error}")

    def _ask(self, question: TokenizerInfo | Specification) -> Verdict | int | None:
        """If there is no verdict, how the process ended."""
        try:
            send(self._stream, question)
            return receive(self._stream, Verdict)
        except (EOFError, OSError, ValueError):
            return self._stop()
        except BaseException:  # its late answer would be taken for the next question's
            self._stop()
            raise

    def _stop(self) -> int | None:
        with self._lifetime:
            process, self._process = self._process, None
            if process is None:
                return None
            process.kill()
            status = process.wait()
            with contextlib.suppress(OSError):
                self._stream.close()
            return status


def _specification(params: StructuredOutputsParams) -> Specification:
    if params.choice is not None:
        return Specification("choice", json.dumps(params.choice), MAX_COMPILE_S, params.frame)
    for form in _TEXT_FORMS:
        if (text := getattr(params, form)) is not None:
            return Specification(form, text, MAX_COMPILE_S, params.frame)
    return Specification("json", '{"type": "object"}', MAX_COMPILE_S, params.frame)

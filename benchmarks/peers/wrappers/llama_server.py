"""llama.cpp behind /v1/completions, one request at a time."""

import argparse
import socket
from collections.abc import Iterator

import llama_cpp
import numpy as np

from benchmarks.peers.wrappers.completions import CompletionsServer, common_flags


class LlamaCpp:
    def __init__(self, args: argparse.Namespace) -> None:
        self._model = llama_cpp.Llama(
            args.gguf,
            n_ctx=args.context,
            n_batch=2048,
            n_threads=args.threads,
            n_threads_batch=args.threads,
            flash_attn=True,
            no_perf=True,
            verbose=False,
        )
        self._requests: dict[int, Iterator[int]] = {}

    def add(self, key: int, prompt: list[int], max_tokens: int) -> None:
        self._requests[key] = self._continuation(prompt)

    def step(self) -> Iterator[tuple[int, int]]:
        key, tokens = next(iter(self._requests.items()))
        yield key, next(tokens)

    def drop(self, key: int) -> None:
        del self._requests[key]

    def _continuation(self, tokens: list[int]) -> Iterator[int]:
        # The binding's own samplers copy the vocabulary for each token; an argmax costs less.
        model = self._model
        model.reset()
        while True:
            model.eval(tokens)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield tokens[0]


def main() -> None:
    parser = common_flags()
    parser.add_argument("--context", type=int, required=True)
    args = parser.parse_args()
    engine = LlamaCpp(args)
    version = {
        "version": f"llama-cpp-python {llama_cpp.__version__}",
        "built_for": llama_cpp.llama_print_system_info().decode(),
    }
    CompletionsServer(engine, args.tokenizer, version).serve(
        socket.create_server(("127.0.0.1", args.port))
    )


if __name__ == "__main__":
    main()

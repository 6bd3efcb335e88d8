"""llama.cpp behind /v1/completions, batched continuously as its own server does it."""

import argparse
import socket
from collections.abc import Iterator
from dataclasses import dataclass

import llama_cpp
import numpy as np

from benchmarks.peers.wrappers.completions import CompletionsServer, common_flags


@dataclass
class _Request:
    uncomputed: list[int]
    computed: int = 0
    slot: int | None = None  # None while it waits for one


class LlamaCpp:
    def __init__(self, args: argparse.Namespace) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            args.gguf.encode(), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise SystemExit(f"llama.cpp can't load {args.gguf}")
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max = args.slots * args.context, args.slots
        params.n_batch, params.kv_unified = args.step_tokens, args.unified_kv
        params.n_threads = params.n_threads_batch = args.threads
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = llama_cpp.llama_init_from_model(model, params)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(args.step_tokens, 0, 1)
        self._step_tokens = args.step_tokens
        self._free_slots = set(range(args.slots))
        self._requests: dict[int, _Request] = {}

    def add(self, key: int, prompt: list[int], max_tokens: int) -> None:
        self._requests[key] = _Request(prompt)

    def step(self) -> Iterator[tuple[int, int]]:
        self._batch.n_tokens = 0
        last_rows = {}
        for key, count in self._schedule():
            self._append(self._requests[key], count)
            if not self._requests[key].uncomputed:
                last_rows[key] = self._batch.n_tokens - 1
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise SystemExit(f"llama_decode failed with status {status}")
        for key, row in last_rows.items():
            # The binding's own samplers copy the vocabulary for each token; an argmax costs less.
            logits = llama_cpp.llama_get_logits_ith(self._context, row)
            token = int(np.ctypeslib.as_array(logits, (self._vocab_size,)).argmax())
            self._requests[key].uncomputed = [token]
            yield key, token

    def drop(self, key: int) -> None:
        if (slot := self._requests.pop(key).slot) is not None:
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), slot, -1, -1)
            self._free_slots.add(slot)

    def _schedule(self) -> list[tuple[int, int]]:
        """Each request's tokens in this step. The oldest go first, and those are decoding."""
        room, counts = self._step_tokens, []
        for key, request in self._requests.items():
            if request.slot is None and self._free_slots:
                request.slot = min(self._free_slots)
                self._free_slots.remove(request.slot)
            if request.slot is not None and room:
                count = min(room, len(request.uncomputed))
                counts.append((request.slot, key, count))
                room -= count
        # With a cache for each slot, llama.cpp computes together only slots that come in order.
        return [(key, count) for _, key, count in sorted(counts)]

    def _append(self, request: _Request, count: int) -> None:
        batch = self._batch
        for index, token in enumerate(request.uncomputed[:count]):
            row = batch.n_tokens + index
            batch.token[row], batch.pos[row] = token, request.computed + index
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, request.slot
            batch.logits[row] = index == len(request.uncomputed) - 1
        batch.n_tokens += count
        request.computed += count
        request.uncomputed = request.uncomputed[count:]


def main() -> None:
    parser = common_flags()
    parser.add_argument("--context", type=int, required=True, help="tokens in a slot")
    parser.add_argument("--slots", type=int, required=True)
    parser.add_argument("--step-tokens", type=int, required=True)
    parser.add_argument("--unified-kv", action="store_true", help="one cache for all slots")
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

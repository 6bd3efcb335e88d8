"""OpenVINO GenAI's continuous batching, behind /v1/completions."""

import argparse
import socket
from collections.abc import Iterator

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.peers.wrappers.completions import CompletionsServer


class OpenVino:
    def __init__(self, args: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.dynamic_split_fuse = True
        scheduler.max_num_batched_tokens = args.step_tokens
        scheduler.enable_prefix_caching = args.prefix_caching
        scheduler.num_kv_blocks = args.kv_blocks
        properties = {
            "INFERENCE_NUM_THREADS": args.threads,
            "ENABLE_HYPER_THREADING": True,  # or it leaves one of two sibling threads idle
            "INFERENCE_PRECISION_HINT": args.compute,
            "KV_CACHE_PRECISION": args.kv,
        }
        self._pipeline = genai.ContinuousBatchingPipeline(args.model, scheduler, "CPU", properties)
        self._handles: dict[int, genai.GenerationHandle] = {}

    def add(self, key: int, prompt: list[int], max_tokens: int) -> None:
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
        ids = openvino.Tensor(np.array([prompt], dtype=np.int64))
        self._handles[key] = self._pipeline.add_request(key, ids, config)

    def step(self) -> Iterator[tuple[int, int]]:
        self._pipeline.step()
        for key, handle in self._handles.items():
            while handle.can_read():
                for output in handle.read().values():
                    yield from ((key, token) for token in output.generated_ids)

    def drop(self, key: int) -> None:
        handle = self._handles.pop(key)
        if handle.get_status() == genai.GenerationStatus.RUNNING:
            handle.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--tokenizer", "--compute", "--kv"):
        parser.add_argument(flag, required=True)
    for flag in ("--port", "--threads", "--step-tokens", "--kv-blocks"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--prefix-caching", action="store_true")
    args = parser.parse_args()
    server = CompletionsServer(OpenVino(args), args.tokenizer, {"version": genai.__version__})
    server.serve(socket.create_server(("127.0.0.1", args.port)))


if __name__ == "__main__":
    main()

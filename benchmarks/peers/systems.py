"""The systems that are compared, and the rows that each runs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Engine = Literal["splitserve", "vllm", "openvino", "llama.cpp"]
# A ratio compares the best system of one side with the best of another.
Side = Literal["auto", "fixed", "float", "peer"]

ROWS = ("one-stream", "prefill", "streams", "interference", "chat", "summary", "agent")
GOODPUT_ROWS = ROWS[4:]
USUAL_ROWS = ROWS[:-1]  # `agent` needs servers with other settings
# Each stream of `interference` would need a slot of the longest context.
_LLAMA_ROWS = (*ROWS[:3], *GOODPUT_ROWS)
_LLAMA_SHORT_STEPS = ("--batch-size", "256", "--kv-unified")
_VLLM_SHORT_STEPS = ("--max-num-batched-tokens", "256")
# What /proc/cpuinfo calls an instruction set, and what llama.cpp does.
_LLAMA_ISAS = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "asimd": "NEON",
}


@dataclass(frozen=True)
class System:
    name: str
    engine: Engine
    side: Side
    rows: tuple[str, ...] = USUAL_ROWS
    flags: tuple[str, ...] = ()


SYSTEMS = {
    system.name: system
    for system in (
        System("auto", "splitserve", "auto", ROWS),
        System("split", "splitserve", "fixed", flags=("--mode", "split")),
        System("colocated", "splitserve", "fixed", flags=("--mode", "colocated")),
        System("bfloat16", "splitserve", "float", ("prefill",)),
        System("openvino", "openvino", "peer", ROWS, ("--step-tokens", "256")),
        System("openvino-2048", "openvino", "peer", ROWS[1:3], ("--step-tokens", "2048")),
        System("vllm", "vllm", "peer"),
        System("vllm-256", "vllm", "peer", ROWS[3:], _VLLM_SHORT_STEPS),
        System("vllm-lmcache", "vllm", "peer", ("agent",), _VLLM_SHORT_STEPS),
        System("llama.cpp", "llama.cpp", "peer", _LLAMA_ROWS),
        System("llama.cpp-256", "llama.cpp", "peer", _LLAMA_ROWS[2:-1], _LLAMA_SHORT_STEPS),
    )
}


@dataclass(frozen=True)
class HostCpu:
    cores: tuple[int, ...]
    features: frozenset[str]

    @classmethod
    def here(cls) -> "HostCpu":
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        features = next(value for key, _, value in lines if key.strip() in ("flags", "Features"))
        return cls(tuple(sorted(os.sched_getaffinity(0))), frozenset(features.split()))

    @property
    def has_bf16(self) -> bool:
        return not self.features.isdisjoint(("avx512_bf16", "amx_bf16", "bf16"))

    def unused_by_llama(self, built_for: str) -> list[str]:
        """The CPU's instruction sets that are missing from llama.cpp's report of its build."""
        used = {each.rpartition(":")[2].strip() for each in built_for.split("|")}
        offered = (name for flag, name in _LLAMA_ISAS.items() if flag in self.features)
        return [name for name in offered if f"{name} = 1" not in used]

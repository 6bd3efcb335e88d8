"""The systems that are compared, and the settings at which each is fastest on this CPU."""

import ctypes.util
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from benchmarks.peers.install import PeerEnvironment, Unavailable, last_line
from splitserve.config.slo import SLOConfig
from splitserve.models.spec import ModelSource

Engine = Literal["splitserve", "vllm", "openvino", "llama.cpp"]
# A ratio compares the best system of one side with the best of another.
Side = Literal["auto", "fixed", "peer"]

ROWS = ("one-stream", "prefill", "streams", "interference", "chat", "summary")
GOODPUT_ROWS = ROWS[4:]
# Each stream of `interference` would need a slot of the longest context.
_LLAMA_ROWS = (*ROWS[:3], *GOODPUT_ROWS)
_LLAMA_SHORT_STEPS = ("--step-tokens", "256", "--unified-kv")
_WRAPPERS = "benchmarks.peers.wrappers"
_VLLM_CONTEXT = 8192
# What /proc/cpuinfo calls an instruction set, and what llama.cpp does.
_LLAMA_ISAS = {"avx2": "AVX2", "avx512f": "AVX512", "avx512_bf16": "AVX512_BF16", "asimd": "NEON"}


@dataclass(frozen=True)
class System:
    name: str
    engine: Engine
    side: Side
    rows: tuple[str, ...] = ROWS
    flags: tuple[str, ...] = ()


SYSTEMS = {
    system.name: system
    for system in (
        System("auto", "splitserve", "auto"),
        System("split", "splitserve", "fixed", flags=("--mode", "split")),
        System("colocated", "splitserve", "fixed", flags=("--mode", "colocated")),
        System("openvino", "openvino", "peer", flags=("--step-tokens", "256")),
        System("openvino-2048", "openvino", "peer", ROWS[1:3], ("--step-tokens", "2048")),
        System("vllm", "vllm", "peer"),
        System("vllm-256", "vllm", "peer", ROWS[3:], ("--max-num-batched-tokens", "256")),
        System("llama.cpp", "llama.cpp", "peer", _LLAMA_ROWS, ("--step-tokens", "2048")),
        System("llama.cpp-256", "llama.cpp", "peer", _LLAMA_ROWS[2:], _LLAMA_SHORT_STEPS),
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


@dataclass(frozen=True)
class ServerCommand:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)  # beside the inherited ones


@dataclass(frozen=True)
class CommandBuilder:
    """Call it only where there is no route out: it runs the peers' own tools."""

    folder: Path
    model: ModelSource
    machine: HostCpu
    context: int  # the longest prompt and output
    streams: int

    def launch(self, system: System, port: int, objectives: SLOConfig) -> ServerCommand:
        if system.engine == "splitserve":
            launch = self._ours(objectives)
        else:
            environment = PeerEnvironment(self.folder, system.engine)
            prepare = {"vllm": self._vllm, "openvino": self._openvino, "llama.cpp": self._llama}
            launch = prepare[system.engine](environment)
        return ServerCommand(
            [*launch.command, *system.flags, "--port", str(port)], launch.variables
        )

    @property
    def _no_telemetry(self) -> dict[str, str]:
        """Peers keep their caches and their consent to telemetry in a home of their own."""
        home = self.folder / "home"
        home.mkdir(exist_ok=True)
        return {"HOME": str(home), "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def _ours(self, objectives: SLOConfig) -> ServerCommand:
        command = [str(Path(sys.executable).with_name("splitserve")), "serve", self.model.folder]
        command += ["--served-model-name", "model", "--dtype", "bfloat16"]
        command += ["--ttft-slo", str(objectives.ttft_s), "--tpot-slo", str(objectives.tpot_s)]
        # Being frozen is no fault here. Heartbeats are sent just as often.
        return ServerCommand([*command, "--worker-timeout", "86400"])

    def _vllm(self, environment: PeerEnvironment) -> ServerCommand:
        tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
        if not tcmalloc:
            raise Unavailable("it is unfairly slow without tcmalloc (libtcmalloc-minimal4)")
        preloads = [tcmalloc, *map(str, environment.root.glob("lib/libiomp5.so"))]
        programs = environment.python.parent
        command = [
            str(programs / "vllm"),
            "serve",
            self.model.folder,
            "--served-model-name",
            "model",
        ]
        command += ["--dtype", "bfloat16" if self.machine.has_bf16 else "float32"]
        # It refuses to start unless its KV holds one sequence of this length.
        longest = min(self.model.spec.max_positions, max(self.context, _VLLM_CONTEXT))
        command += ["--max-model-len", str(longest)]
        command += ["--host", "127.0.0.1", "--no-enable-prefix-caching"]
        command += ["--disable-log-stats", "--disable-uvicorn-access-log"]
        variables = {
            "LD_PRELOAD": ":".join(preloads),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "home" / "inductor"),
            "VLLM_CPU_KVCACHE_SPACE": "2",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, self.machine.cores)),
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        return ServerCommand(command, self._no_telemetry | variables)

    def _openvino(self, environment: PeerEnvironment) -> ServerCommand:
        self._run(environment.python.with_name("opt_in_out"), "--opt_out")
        compute, kv = ("bf16", "bf16") if self.machine.has_bf16 else ("f32", "f16")
        command = self._wrapper(environment, "openvino_server", "F16")
        return ServerCommand([*command, "--compute", compute, "--kv", kv], self._no_telemetry)

    def _llama(self, environment: PeerEnvironment) -> ServerCommand:
        precision = "BF16" if self.machine.has_bf16 else "F16"
        command = self._wrapper(environment, "llama_server", precision)
        command += ["--context", str(max(self.context, 256)), "--slots", str(self.streams)]
        return ServerCommand(command, self._no_telemetry)

    def _wrapper(self, environment: PeerEnvironment, module: str, precision: str) -> list[str]:
        python = str(environment.python)
        gguf = self.folder / "gguf" / f"{self.model.digest}-{precision}.gguf"
        if not gguf.exists():
            gguf.parent.mkdir(exist_ok=True)
            self._run(python, "-m", f"{_WRAPPERS}.write_gguf", self.model.folder, gguf, precision)
        command = [python, "-m", f"{_WRAPPERS}.{module}", "--gguf", str(gguf)]
        command += ["--tokenizer", f"{self.model.folder}/tokenizer.json"]
        return [*command, "--threads", str(len(self.machine.cores))]

    def _run(self, *command: str | Path) -> None:
        log = self.folder / "logs" / "prepare.log"
        with log.open("w") as output:
            ended = subprocess.run(
                command, stdout=output, stderr=output, env=os.environ | self._no_telemetry
            )
        if ended.returncode:
            raise Unavailable(f"it could not be prepared: {last_line(log)}")

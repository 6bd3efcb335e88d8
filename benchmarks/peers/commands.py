"""Each system's command line, with the settings at which it is fastest on this CPU."""

import ctypes.util
import json
import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from benchmarks.peers.install import PeerEnvironment, Unavailable
from benchmarks.peers.model_files import ModelFiles
from benchmarks.peers.results import Plan
from benchmarks.peers.systems import HostCpu, System
from splitserve.config.engine import EngineConfig
from splitserve.config.slo import SLOConfig
from splitserve.models.footprint import kv_token_bytes
from splitserve.runtime.resolve_config import resolve_config
from splitserve.runtime.resources.memory import pool_block_bytes

_KV_BYTES = 2 << 30  # as in our default pool
_DISK_GIB = 4
_VLLM_CONTEXT = 8192
_SMALL_BLOCK = 32  # OpenVINO's, and the least that vLLM prefers
_LLAMA_AGENT_SLOTS = 4


@dataclass(frozen=True)
class ServerCommand:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)  # beside the inherited ones


@dataclass(frozen=True)
class CommandBuilder:
    """Call it only where there is no route out: it runs the peers' own tools."""

    files: ModelFiles
    machine: HostCpu
    plan: Plan
    context: int  # the longest prompt and output
    disk: Path  # an empty folder, for the systems that keep KV on a disk

    def launch(self, system: System, port: int, objectives: SLOConfig) -> ServerCommand:
        if system.engine == "splitserve":
            launch = self._ours(system, objectives)
        else:
            prepare = {"vllm": self._vllm, "openvino": self._openvino, "llama.cpp": self._llama}
            launch = prepare[system.engine](
                system, PeerEnvironment(self.files.folder, system.engine)
            )
        return ServerCommand(
            [*launch.command, *system.flags, "--port", str(port)], launch.variables
        )

    @cached_property
    def kv_bytes(self) -> int:
        """A peer's RAM for KV. With sessions, that is our pool and the staging for our disk."""
        if not self.plan.has_sessions:
            return _KV_BYTES
        pool = {"kv_cache_tokens": self.plan.scaled_pool, "kv_store_dir": str(self.disk / "ours")}
        config = EngineConfig(model=self.files.model.folder, dtype="bfloat16", **pool)
        (instance,) = resolve_config(config, self.files.model, {"one": "both"})
        blocks = instance.cache.num_blocks + instance.cache.staging_blocks
        return blocks * pool_block_bytes(instance)

    def _ours(self, system: System, objectives: SLOConfig) -> ServerCommand:
        is_quantised = self.plan.gguf and system.side != "float"
        model = self.files.gguf(self.plan.gguf) if is_quantised else self.files.model.folder
        command = [str(Path(sys.executable).with_name("splitserve")), "serve", str(model)]
        command += ["--no-speculation"]
        command += ["--served-model-name", "model", "--dtype", "bfloat16"]
        command += ["--ttft-slo", str(objectives.ttft_s), "--tpot-slo", str(objectives.tpot_s)]
        if self.plan.has_sessions:  # each instance would have a pool
            command += ["--mode", "auto", "--instances", "1"]
            command += ["--kv-cache-tokens", str(self.plan.scaled_pool)]
            command += [
                "--kv-store-dir",
                str(self.disk / "ours"),
                "--kv-store-disk",
                str(_DISK_GIB),
            ]
        # Being frozen is no fault here. Heartbeats are sent just as often.
        return ServerCommand([*command, "--worker-timeout", "86400"])

    def _vllm(self, system: System, environment: PeerEnvironment) -> ServerCommand:
        tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
        if not tcmalloc:
            raise Unavailable("it is unfairly slow without tcmalloc (libtcmalloc-minimal4)")
        preloads = [tcmalloc, *map(str, environment.root.glob("lib/libiomp5.so"))]
        model, kv_bytes = self.files.model, self.kv_bytes
        command = [str(environment.program("vllm")), "serve", model.folder]
        command += ["--served-model-name", "model", "--host", "127.0.0.1"]
        command += ["--dtype", "bfloat16" if self.machine.has_bf16 else "float32"]
        command += ["--disable-log-stats", "--disable-uvicorn-access-log"]
        # It refuses to start unless its KV holds one sequence of this length.
        longest = min(model.spec.max_positions, max(self.context, _VLLM_CONTEXT))
        if self.plan.has_sessions:
            longest = self.context + _SMALL_BLOCK
            command += ["--block-size", str(_SMALL_BLOCK), "--enable-prompt-tokens-details"]
        else:
            command += ["--no-enable-prefix-caching"]
        if system.name == "vllm-lmcache":
            kv_bytes //= 2
            command += ["--kv-transfer-config", self._lmcache(kv_bytes)]
        command += ["--max-model-len", str(longest), "--kv-cache-memory-bytes", str(kv_bytes)]
        variables = {
            "LD_PRELOAD": ":".join(preloads),
            "PATH": f"{environment.python.parent}:{os.environ['PATH']}",
            "TORCHINDUCTOR_CACHE_DIR": str(self.files.folder / "home" / "inductor"),
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, self.machine.cores)),
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "LMCACHE_TRACK_USAGE": "false",
            "LMCACHE_LOG_LEVEL": "WARNING",
        }
        return ServerCommand(command, self.files.no_telemetry | variables)

    def _lmcache(self, ram_bytes: int) -> str:
        """vLLM starts LMCache's server, and hands it KV through shared memory."""
        disk = json.dumps({"type": "fs_native", "base_path": str(self.disk / "lmcache")})
        server = (
            f"--l1-size-gb {ram_bytes / 2**30} --no-l1-use-lazy --eviction-policy LRU "
            f"--l2-adapter '{disk}' --chunk-size {2 * _SMALL_BLOCK} --disable-observability "
            "--supported-transfer-mode engine_driven --shm-name lmcache "
            "--worker-reap-timeout-seconds 0"  # it is frozen between turns
        )
        settings = {
            "host": "tcp://127.0.0.1",
            "save_decode_cache": True,
            "autostart": True,
            "autostart.server_args": server,
            "autostart.wait_timeout": 600,
        }
        extra = {f"lmcache.mp.{key}": value for key, value in settings.items()}
        connector = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
        return json.dumps(connector | {"kv_connector_extra_config": extra})

    def _openvino(self, _: System, environment: PeerEnvironment) -> ServerCommand:
        self.files.run(environment.program("opt_in_out"), "--opt_out")
        compute, kv = ("bf16", "bf16") if self.machine.has_bf16 else ("f32", "f16")
        weights = {None: "fp16", "Q8_0": "int8"}.get(self.plan.gguf, "int4")
        block_bytes = _SMALL_BLOCK * kv_token_bytes(self.files.model.spec, "bfloat16")
        command = [str(environment.python), "-m", "benchmarks.peers.wrappers.openvino_server"]
        command += ["--model", str(self.files.openvino(weights))]
        command += ["--tokenizer", f"{self.files.model.folder}/tokenizer.json"]
        command += ["--threads", str(len(self.machine.cores)), "--compute", compute, "--kv", kv]
        command += ["--kv-blocks", str(self.kv_bytes // block_bytes)]
        command += ["--prefix-caching"] * self.plan.has_sessions
        return ServerCommand(command, self.files.no_telemetry)

    def _llama(self, _: System, environment: PeerEnvironment) -> ServerCommand:
        model = self.files.gguf(self.plan.gguf or ("BF16" if self.machine.has_bf16 else "F16"))
        command = [str(environment.program("llama-server")), "--model", str(model)]
        command += ["--alias", "model", "--host", "127.0.0.1", "--offline", "--no-ui", "--special"]
        command += ["--threads", str(len(self.machine.cores)), "--flash-attn", "on", "--fit", "off"]
        command += ["--verbosity", "4"]  # at which it names its instruction sets
        if self.plan.has_sessions:
            # It saves KV to a disk only when a client tells it to, so it gets that room as RAM.
            slots, cache_mib = _LLAMA_AGENT_SLOTS, _DISK_GIB << 10
            # Or it takes any slot with the system prompt, and overlooks the session in its cache.
            command += ["--slot-prompt-similarity", "0"]
        else:
            slots, cache_mib = self.plan.streams[0], 0
        command += ["--parallel", str(slots), "--ctx-size", str(slots * (self.context + 2))]
        return ServerCommand([*command, "--cache-ram", str(cache_mib)], self.files.no_telemetry)

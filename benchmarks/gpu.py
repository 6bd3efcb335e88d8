"""Times the Triton back end's steps and a hand-off, against limits measured on the same GPU.

Weights are random. Steps are queued one ahead, as in service, and include sampling. The hand-off is
timed in a real split deployment, as its front end sees it, so its messages count too. The
steps are timed again with 4-bit weights, and with int8 ones.
"""

import argparse
import asyncio
import dataclasses
import gc
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.cases import BLOCK_SIZE, StepCase, weight_bytes
from benchmarks.probe import Spread
from splitserve.backends.base import ModelSetup
from splitserve.config.engine import EngineConfig
from splitserve.config.model import DType
from splitserve.config.parallel import Layout
from splitserve.config.scheduler import SchedulerConfig
from splitserve.errors import SplitserveError
from splitserve.models import footprint
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from splitserve.models.sharding import shard_of
from splitserve.models.spec import ModelSource, ModelSpec, Quantization
from splitserve.protocol.request import Request, Token
from splitserve.runtime.deployment import Deployment
from testkit.checkpoints import write_llama_8b

DTYPE: DType = "bfloat16"
ROUND_S = 0.2
SCHEMES = {
    "4-bit": Quantization(method="gptq", bits=4, group_size=128),
    "int8": Quantization(method="gptq", bits=8),  # laid out as `--quantization int8` is
}


@dataclass(frozen=True)
class GpuFigure:
    name: str
    milliseconds: Spread
    share: Spread
    of: str
    target: str | None


@dataclass(frozen=True)
class GpuReport:
    device: str
    gigabytes_per_s: float
    teraflops_per_s: float
    figures: list[GpuFigure]

    def lines(self) -> Iterator[str]:
        yield f"{self.device}: {self.gigabytes_per_s:.0f} GB/s, {self.teraflops_per_s:.0f} TFLOP/s"
        yield f"{'median (quartiles)':<40}{'ms':<30}share"
        for each in self.figures:
            yield (
                f"{each.name:<40}{format(each.milliseconds, '.2f'):<30}"
                f"{each.share:.1%} of {each.of}"
            ) + (f"; the target is {each.target}" if each.target else "")


async def time_handoff(source: ModelSource, device: str, tokens: int, rounds: int) -> GpuFigure:
    config = EngineConfig.from_options(
        source.folder,
        {"device": device, "backend": "triton", "dtype": DTYPE, "load_format": "dummy"}
        | {"mode": "split", "kv_cache_tokens": 2 * tokens + BLOCK_SIZE, "max_num_seqs": 8},
    )
    deployment, random = Deployment(config, source), np.random.default_rng(0)
    events: asyncio.Queue[Token | SplitserveError] = asyncio.Queue()
    samples = []
    await deployment.start()
    try:
        for _ in range(rounds + 1):
            prompt = random.integers(source.spec.vocab_size, size=tokens).tolist()
            times = deployment.submit(
                Request(prompt=prompt, max_tokens=2), events.put_nowait
            ).timeline
            for _ in range(2):
                if not isinstance(event := await events.get(), Token):
                    raise event
            if not (times.first_token and times.transfer_began and times.transfer_ended):
                raise SplitserveError("the prompt was computed again instead of being handed off")
            samples.append(
                (times.transfer_ended - times.transfer_began, times.first_token - times.submitted)
            )
        transport = deployment.status().handoffs.transport
    finally:
        await deployment.close()
    del samples[0]  # it opened the connection
    return GpuFigure(
        f"hand-off, {tokens} tokens, {transport}",
        Spread.of([1e3 * took for took, _ in samples]),
        Spread.of([took / ttft for took, ttft in samples]),
        "TTFT",
        "under 2%",
    )


class GpuStepTimer:
    def __init__(self, source: ModelSource, device: str, cases: list[StepCase]) -> None:
        import torch

        from splitserve.backends.cuda.backend import TritonBackend
        from splitserve.backends.cuda.device import Device
        from splitserve.backends.cuda.gpu import Gpu

        model = self._model = source.spec
        shard = shard_of(model, Layout(), 0)
        setup = ModelSetup(
            model=model,
            shard=shard,
            dtype=DTYPE,
            block_size=BLOCK_SIZE,
            max_model_len=max(case.length for case in cases),
            scheduler=SchedulerConfig(
                max_num_batched_tokens=max(case.sequences * case.tokens for case in cases),
                max_num_seqs=max(case.sequences for case in cases),
            ),
        )
        self._device = Gpu(0) if device == "cuda" else Device()
        self.name = torch.cuda.get_device_name(0) if device == "cuda" else "Triton's interpreter"
        self._backend = TritonBackend(setup, partial(open_weights, source), self._device)
        shape = setup.pool_shape(max(case.sequences * case.blocks_each for case in cases))
        # Not zeros: a GPU draws less power on them, and runs faster.
        self._random = partial(torch.randn, dtype=torch.bfloat16, device=self._device.place)
        self._backend.attach(self._random(shape.size_bytes // 2).view(torch.uint8).view(shape.dims))

    def bytes_per_s(self) -> float:
        """The better of reading and copying, since a limit that is too low flatters the kernels."""
        source = self._random(min(weight_bytes(self._model, DTYPE), 2 << 30) // 2)
        target = source.clone()
        return max(
            source.nbytes / self._best_seconds(source.sum),
            2 * source.nbytes / self._best_seconds(lambda: target.copy_(source)),
        )

    def flops_per_s(self) -> float:
        size = 2 * self._model.hidden_size
        left, right = self._random(size, size), self._random(size, size)
        return 2 * size**3 / self._best_seconds(lambda: left @ right.T)

    def step_seconds(self, case: StepCase, rounds: int) -> list[float]:
        chunks = case.chunks(self._model.vocab_size, np.random.default_rng(0))
        draws = [each for chunk in chunks for each in chunk.samples]

        def step() -> Iterable[int]:
            return self._backend.sample(self._backend.forward(chunks), draws)

        list(step())  # compiles
        samples = []
        for _ in range(rounds):
            steps, began, running = 1, time.perf_counter(), step()
            while time.perf_counter() - began < ROUND_S:
                steps, ending, running = steps + 1, running, step()
                list(ending)
            list(running)
            samples.append((time.perf_counter() - began) / steps)
        return samples

    def _best_seconds(self, run: Callable[[], object]) -> float:
        samples = []
        for _ in range(5):
            self._device.compute.fence()()
            began = time.perf_counter()
            for _ in range(10):
                run()
            self._device.compute.fence()()
            samples.append((time.perf_counter() - began) / 10)
        return min(samples)


def _read_bytes(case: StepCase, model: ModelSpec) -> int:
    kv_bytes = case.sequences * case.length * footprint.kv_token_bytes(model, DTYPE)
    layers_bytes = footprint.layers_bytes(model, DTYPE)
    return kv_bytes + layers_bytes + footprint.head_bytes(model, DTYPE)


def measure(
    source: ModelSource, device: str, *, batch: int, context: int, prompt: int, rounds: int
) -> GpuReport:
    # First, while this process holds none of the GPU.
    handoff = asyncio.run(time_handoff(source, device, prompt, rounds))
    decodes = [StepCase(f"decode, batch {n}, context {context}", n, 1, context) for n in (1, batch)]
    prefill = StepCase(f"prefill, {prompt} tokens", 1, prompt, prompt)
    figures = []
    for label, scheme in {"": None, **SCHEMES}.items():
        model = msgspec.structs.replace(source.spec, quantization=scheme)
        timer = GpuStepTimer(
            msgspec.structs.replace(source, spec=model), device, [*decodes, prefill]
        )
        if scheme is None:
            name, bytes_per_s, flops_per_s = timer.name, timer.bytes_per_s(), timer.flops_per_s()
        limits = [(c, _read_bytes(c, model) / bytes_per_s, "bandwidth", "75%") for c in decodes]
        limits.append((prefill, prefill.flops(model) / flops_per_s, "matrix peak", "55%"))
        for case, least_s, of, target in limits:
            samples = timer.step_seconds(case, rounds)
            milliseconds = Spread.of([1e3 * took for took in samples])
            share = Spread.of([least_s / took for took in samples])
            title = f"{label} {case.name}".lstrip()
            figures.append(GpuFigure(title, milliseconds, share, of, None if scheme else target))
        del timer
        gc.collect()  # now, since its graphs must not be destroyed while the next are captured
    return GpuReport(name, bytes_per_s / 1e9, flops_per_s / 1e12, [*figures, handoff])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", help="only its shape is used; by default Llama-3.1-8B's")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--batch", type=int, default=64, help="sequences in the larger decode")
    parser.add_argument("--context", type=int, default=1024, help="tokens behind a decode")
    parser.add_argument("--prompt", type=int, default=4096, help="tokens in the prefill")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    args = parser.parse_args()
    sizes = {name: getattr(args, name) for name in ("batch", "context", "prompt", "rounds")}
    if min(sizes.values()) < 1:
        parser.error("--batch, --context, --prompt and --rounds must be at least 1")
    try:
        with tempfile.TemporaryDirectory() as folder:
            source = find_model(args.model or write_llama_8b(Path(folder)), dummy_weights=True)
            if max(args.context, args.prompt) > source.spec.max_positions:
                parser.error(f"the model has only {source.spec.max_positions} positions")
            report = measure(source, args.device, **sizes)
    except SplitserveError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(json.dumps(dataclasses.asdict(report)) if args.json else "\n".join(report.lines()))


if __name__ == "__main__":
    main()

"""The `triton` back end. Its calls only queue work, so the host can run a step ahead.

    load the weights -> `warm_up`, to compile and to measure -> `attach` a KV pool -> steps

A step that only decodes is padded up to the next of a few sizes, each of which has a graph.
"""

import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from splitserve.backends.base import ModelSetup
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.inputs import InputBuffers, Inputs
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.backends.cuda.ops import DeviceCollective, TritonOps
from splitserve.backends.cuda.sampler import DeviceSampler
from splitserve.models.weights import WeightLoader
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import PENDING_TOKEN, Chunk, SamplerOutput, SamplingMetadata

_GRAPH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def graph_sizes(max_sequences: int) -> list[int]:
    return sorted({min(size, max_sequences) for size in _GRAPH_SIZES})


class TritonBackend:
    """Implements `Backend[Tensor]`, and takes `PENDING_TOKEN`."""

    name = "triton"
    kv_format = "triton-1"

    def __init__(
        self,
        setup: ModelSetup,
        load_weights: WeightLoader,
        device: Device,
        group: DeviceCollective | None = None,
        *,
        enforce_eager: bool = False,
    ) -> None:
        self._setup, self._device, self._group = setup, device, group
        vocab_size = setup.model.vocab_size if setup.shard.samples else 0
        self._sampler = DeviceSampler(device, setup.scheduler.max_logit_rows, vocab_size)
        self._ops = TritonOps(setup, device, group, self._sampler.sampled)
        self._model = self._ops.compile(load_weights())
        self._inputs = Inputs(device, setup, self._ops.span_tokens)
        self._sizes = [] if enforce_eager else graph_sizes(setup.scheduler.max_chunks)
        self._graphs: list[Callable[[], None]] = []
        self._placeholders: dict[int, int] = {}  # by sequence, for the token being sampled
        self._pending: list[int] = []  # by row of logits, the step before's placeholder

    def warm_up(self) -> int:
        """Run the largest step of each kind, on a pool of one block a group, to compile kernels.

        Returns the bytes that steps and graphs will need beyond what is held now.
        """
        setup = self._setup
        pool = torch.zeros(setup.pool_shape(1).dims, dtype=torch.uint8, device=self._device.place)
        self._set_pool(pool)
        most, tokens = setup.scheduler.max_chunks, setup.scheduler.max_num_batched_tokens
        each, extra = divmod(min(tokens, most * setup.max_model_len), most)
        steps = (
            [each + (index < extra) for index in range(most)],
            [min(tokens, setup.max_model_len)],
            [1] * most,
        )
        peaks = [self._device.peak_bytes(partial(self._dummy_step, sizes)) for sizes in steps]
        # The graphs keep memory of their own, as much as their largest step needs.
        graph_bytes = peaks[-1] if self._sizes else 0
        if not self._device.interpreted:
            peaks.append(self._device.peak_bytes(self._ops.weights.warm_up))
        return max(peaks) + graph_bytes

    def attach(self, pool: Tensor) -> None:
        """`pool` is bytes, shaped as `PoolShape.dims`. The graphs hold its address."""
        self._set_pool(pool)
        self._inputs.load([], {}, max(self._sizes, default=0))
        # The largest first, so that the others fit in the memory that it took.
        self._graphs = [
            self._device.capture(partial(self._run, self._inputs.on_device(size, size, 0, size)))
            for size in reversed(self._sizes)
        ][::-1]

    def forward(self, chunks: Sequence[Chunk], residual: Tensor | None = None) -> Tensor:
        graph = bisect.bisect_left(self._sizes, len(chunks))
        has_graph = graph < len(self._graphs) and all(len(c.token_ids) == 1 for c in chunks)
        step = self._inputs.load(chunks, self._placeholders, self._sizes[graph] if has_graph else 0)
        if self._group and any(chunk.token_ids[-1] == PENDING_TOKEN for chunk in chunks):
            self._group.broadcast(self._sampler.sampled)
        sequences = [chunk.sequence for chunk in chunks for _ in chunk.samples]
        self._pending = [self._placeholders.get(sequence, 0) for sequence in sequences]
        self._placeholders = {sequence: -1 - row for row, sequence in enumerate(sequences)}
        stream = self._ops.residual[: len(step.token_ids)]
        if residual is not None:
            stream.copy_(residual)
        if has_graph:
            self._graphs[graph]()
        else:
            self._run(step)
        return self._ops.logits[: len(sequences)] if self._setup.shard.is_last_stage else stream

    def sample(
        self, logits: Tensor, samples: Sequence[SamplingMetadata]
    ) -> Iterable[SamplerOutput]:
        return self._sampler(logits, samples, self._pending)

    def _run(self, step: InputBuffers[Tensor]) -> None:
        self._ops.step = step
        self._model()

    def _set_pool(self, pool: Tensor) -> None:
        self._ops.kv = pool.view(self._ops.dtype)

    def _dummy_step(self, sizes: list[int]) -> None:
        sampling = Sampling(temperature=1.0, presence_penalty=1.0)
        allowed = b"\xff" * parts(self._setup.model.vocab_size, 8)
        metadata = SamplingMetadata(sampling, 1, 1, [0], logprobs=1, allowed=allowed)
        setup, chunks = self._setup, []
        rows = setup.scheduler.max_logit_rows // len(sizes)  # as with `prompt_logprobs`
        for index, size in enumerate(sizes):
            tables = [[0] * parts(size, setup.block_size)] * len(setup.model.cache_groups)
            chunks.append(Chunk(index, 0, [0] * size, tables, [metadata] * min(size, rows)))
        logits = self.forward(chunks)
        if self._setup.shard.samples:
            list(self.sample(logits, [metadata] * len(logits)))

"""The `triton` back end. Its calls only queue work, so the host can run a step ahead.

    load the weights -> `rehearse`, to compile and to measure -> `attach` a KV pool -> steps

A step that only decodes is padded up to the next of a few sizes, each of which has a graph.
"""

import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from splitserve.backends.base import ModelBuilder, ModelSetup
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.inputs import Inputs, StepShape
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.backends.cuda.ops import Group, TritonOps
from splitserve.backends.cuda.sampler import Sampler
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
        build_model: ModelBuilder,
        device: Device,
        group: Group | None = None,
        *,
        enforce_eager: bool = False,
    ) -> None:
        self._setup, self._device, self._group = setup, device, group
        self._sampler = Sampler(device, setup.max_logit_rows)
        self._ops = TritonOps(setup, device, group, self._sampler.sampled)
        self._inputs = Inputs(device, setup, self._ops.span_tokens)
        self._model = build_model(self._ops)
        self._sizes = [] if enforce_eager else graph_sizes(setup.max_num_seqs)
        self._graphs: list[Callable[[], None]] = []
        self._drawing: dict[int, int] = {}  # what stands for each token that this step draws
        self._pending: list[int] = []

    def rehearse(self) -> int:
        """Run the largest step of each kind, on a pool of one block. This compiles the kernels.

        Returns the bytes that steps and graphs will need beyond what is held now.
        """
        setup = self._setup
        self._use(
            torch.zeros(setup.pool_shape(1).dims, dtype=torch.uint8, device=self._device.place)
        )
        most = setup.max_num_seqs
        each, extra = divmod(min(setup.max_num_batched_tokens, most * setup.max_model_len), most)
        steps = (
            [each + (index < extra) for index in range(most)],
            [min(setup.max_num_batched_tokens, setup.max_model_len)],
            [1] * most,
        )
        peaks = [self._device.peak_bytes(partial(self._rehearse, sizes)) for sizes in steps]
        # The graphs keep memory of their own, as much as their largest step needs.
        graph_bytes = peaks[-1] if self._sizes else 0
        if not self._device.interpreted:
            peaks.append(self._device.peak_bytes(self._ops.weights.rehearse))
        return max(peaks) + graph_bytes

    def attach(self, pool: Tensor) -> None:
        """`pool` is bytes, shaped as `PoolShape.dims`. The graphs hold its address."""
        self._use(pool)
        self._inputs.load([], {}, max(self._sizes, default=0))
        # The largest first, so that the others fit in the memory that it took.
        self._graphs = [
            self._device.capture(partial(self._run, StepShape.decoding(size)))
            for size in reversed(self._sizes)
        ][::-1]

    def forward(self, chunks: Sequence[Chunk], residual: Tensor | None = None) -> Tensor:
        graph = bisect.bisect_left(self._sizes, len(chunks))
        has_graph = graph < len(self._graphs) and all(len(c.token_ids) == 1 for c in chunks)
        shape = self._inputs.load(chunks, self._drawing, self._sizes[graph] if has_graph else 0)
        if self._group and any(chunk.token_ids[-1] == PENDING_TOKEN for chunk in chunks):
            self._group.broadcast(self._sampler.sampled)
        drawing = [chunk.sequence for chunk in chunks for _ in chunk.samples]
        self._pending = [self._drawing.get(sequence, 0) for sequence in drawing]
        self._drawing = {sequence: -1 - row for row, sequence in enumerate(drawing)}
        stream = self._ops.stream[: shape.tokens]
        if residual is not None:
            stream.copy_(residual)
        if has_graph:
            self._graphs[graph]()
        else:
            self._run(shape)
        return self._ops.scores[: shape.draws] if self._setup.shard.is_last_stage else stream

    def sample(self, logits: Tensor, draws: Sequence[SamplingMetadata]) -> Iterable[SamplerOutput]:
        return self._sampler(logits, draws, self._pending)

    def _run(self, shape: StepShape) -> None:
        self._ops.step = self._inputs.on_device(shape)
        self._model().settled()

    def _use(self, pool: Tensor) -> None:
        cell = (2, self._setup.block_size, self._setup.model.head_dim)
        self._ops.kv = pool.view(self._ops.dtype).view(*pool.shape[:3], *cell)

    def _rehearse(self, sizes: list[int]) -> None:
        sampling = Sampling(temperature=1.0, presence_penalty=1.0)
        allowed = b"\xff" * parts(self._setup.model.vocab_size, 8)
        draw = SamplingMetadata(sampling, 1, 1, [0], logprobs=1, allowed=allowed)
        setup, chunks = self._setup, []
        rows = setup.max_logit_rows // len(sizes)  # as a prompt that is scored has
        for index, size in enumerate(sizes):
            tables = [[0] * parts(size, setup.block_size)] * len(setup.model.cache_groups)
            chunks.append(Chunk(index, 0, [0] * size, tables, [draw] * min(size, rows)))
        logits = self.forward(chunks)
        if self._setup.shard.samples:
            list(self.sample(logits, [draw] * len(logits)))

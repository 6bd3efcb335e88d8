"""One rank's share of the model, and the running of a step on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, cast

from splitserve.backends.base import Backend, ModelBuilder, ModelSetup, Rows
from splitserve.models.decoder import Decoder
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.ops import Ops
from splitserve.models.sharding import Shard, shard_of
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.rank_messages import LoadedWeights
from splitserve.protocol.step import SamplerOutput, StepPlan
from splitserve.worker.kv.transfer import RankKv
from splitserve.worker.sampling.sampler import NO_PICKS, Picker, Picks


class Pipeline(Protocol[Rows]):
    """This rank's links to the same rank of the stages before and after it."""

    def receive(self, tokens: int) -> Rows: ...

    def send(self, residual: Rows) -> None:
        """`residual` may be overwritten by the next step."""


class _Threaded(Protocol):
    threads: int


@dataclass(frozen=True)
class Worker(Generic[Rows]):
    shard: Shard
    backend: Backend[Rows]
    kv: RankKv
    pipeline: Pipeline[Rows]
    picker: Picker = field(default_factory=Picker)
    weights: LoadedWeights | None = None  # known once all has loaded

    def step(self, plan: StepPlan) -> Callable[[], list[SamplerOutput]]:
        """Begin a step. The result waits until it is complete, and gives its tokens.

        In host memory it is complete already. On a device, begin the next before waiting.
        """
        if plan.threads:
            cast(_Threaded, self.backend).threads = plan.threads
        self.kv.memory.swap(plan)
        picks = self._compute(plan) if plan.chunks else NO_PICKS
        wait = self.kv.memory.fence()

        def finish() -> list[SamplerOutput]:
            wait()
            return picks.read()

        return finish

    def _compute(self, plan: StepPlan) -> Picks:
        residual = None
        if not self.shard.is_first_stage:
            residual = self.pipeline.receive(sum(len(chunk.token_ids) for chunk in plan.chunks))
        result = self.backend.forward(plan.chunks, residual)
        if not self.shard.is_last_stage:
            self.pipeline.send(result)
        return (
            self.picker.pick(self.backend, result, plan.chunks) if self.shard.samples else NO_PICKS
        )


def describe(launch: RankLaunch) -> tuple[ModelSetup, ModelBuilder]:
    settings = launch.instance
    model, scheduler = settings.model.spec, settings.scheduler
    shard = shard_of(model, settings.layout, launch.rank)
    setup = ModelSetup(
        model=model,
        shard=shard,
        dtype=settings.dtype,
        block_size=settings.cache.block_size,
        max_model_len=settings.max_model_len,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        max_num_seqs=min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens),
    )

    def build_model(ops: Ops[Any]) -> Decoder[Any]:
        weights = open_weights(settings.model)
        return Decoder(ops, weights.spec, shard, weights)

    return setup, build_model

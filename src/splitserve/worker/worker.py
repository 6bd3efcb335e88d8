"""One rank's share of the model, and the running of a step on it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from splitserve.backends.base import BackendSetup, Collective, Floats
from splitserve.backends.registry import make_backend
from splitserve.models.checkpoint import open_weights
from splitserve.models.decoder import Decoder
from splitserve.spec.geometry import shard_of
from splitserve.spec.plan import StepPlan
from splitserve.spec.ranks import RankLaunch
from splitserve.worker.kv import RankKv


@dataclass(frozen=True, slots=True)
class StepResult:
    sampled: list[int] = field(default_factory=list)
    residual: Floats | None = None  # for the next stage; valid until the next step


class Worker:
    def __init__(self, launch: RankLaunch, collective: Collective | None) -> None:
        settings = launch.instance
        model = settings.model.spec
        self.shard = shard_of(model, settings.layout, launch.rank)
        self.kv = RankKv(settings, self.shard, launch.network)
        setup = BackendSetup(
            model=model,
            shard=self.shard,
            dtype=settings.dtype,
            block_size=settings.block_size,
            kv=self.kv.pool.array,
            max_model_len=settings.max_model_len,
            max_step_tokens=settings.max_step_tokens,
            max_step_chunks=min(settings.max_running, settings.max_step_tokens),
            threads=launch.threads,
            collective=collective,
        )
        self.backend = make_backend(
            settings.backend,
            setup,
            lambda ops: Decoder(ops, model, self.shard, open_weights(settings.model)),
        )

    def step(self, plan: StepPlan, previous_stage: Callable[[], Floats]) -> StepResult:
        self.kv.swap(plan)
        if not plan.chunks:
            return StepResult()
        residual = None if self.shard.is_first_stage else previous_stage()
        result = self.backend.forward(plan.chunks, residual)
        if not self.shard.is_last_stage:
            return StepResult(residual=result)
        draws = [chunk.draw for chunk in plan.chunks if chunk.draw]
        return StepResult(
            self.backend.sample(result, draws) if draws and self.shard.samples else []
        )

"""Hardware whose costs are round numbers, so that a run can be worked out by hand."""

import json
import math
from dataclasses import dataclass

import msgspec

from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.config.engine import EngineConfig
from splitserve.models.loader.source import find_model
from splitserve.planning.costs.base import Contention, Costs, Hardware, HostCosts, LinkSpeed
from splitserve.planning.simulator.placement import SimulationEnv, build_cluster
from splitserve.planning.simulator.run import simulate

CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}
KV_TOKEN_BYTES = 2 * 4 * 256 * 2
FREE_LINK = LinkSpeed(0.0, 1e15)
FREE_HOST = HostCosts(
    request_s=0,
    prompt_token_s=0,
    output_token_s=0,
    client_request_s=0,
    client_token_s=0,
    hop_s=0,
    step_s=0,
    chunk_s=0,
)


@dataclass(frozen=True)
class LinearSteps:
    step_s: float = 0.010
    prompt_token_s: float = 0.001
    stream_s: float = 0.0
    scaling: float = 1.0  # twice the ranks or threads are 2 ** scaling times as fast

    def supports(self, layout):
        return layout.tp <= 4 and layout.pp <= 4

    def stages(self, layout, threads):
        speed = (layout.tp * threads) ** self.scaling * layout.pp

        def seconds(shape):
            work_s = self.prompt_token_s * shape.prompt_tokens + self.stream_s * shape.streams
            return (self.step_s + work_s) / speed

        return (seconds,) * layout.pp


def write_model(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def toy_env(folder, steps=None, *, cores=0, host=None, sharing=None, network=math.inf, **hardware):
    defaults = {
        "name": "a toy",
        "device": "cpu" if cores else "cuda",
        "devices_per_node": cores or 8,
        "memory_bytes": 32 << 30,
        "within_node": FREE_LINK,
        "between_nodes": FREE_LINK,
    }
    costs = Costs(
        origin="estimated",
        label="of a toy",
        dtype="bfloat16",
        hardware=Hardware(**defaults | hardware),
        host=msgspec.structs.replace(FREE_HOST, **host or {}),
        sharing=sharing or Contention(cores=cores or 1),
        steps=steps or LinearSteps(),
        activation_bytes=512,
    )
    return SimulationEnv(find_model(folder, dummy_weights=True), costs, network)


def workload_of(*requests):
    """Each is (arrival, prompt, output), and then any prefix ids and their span."""
    listed = [WorkloadRequest(index, *fields) for index, fields in enumerate(requests)]
    return Workload("toy", (), None).with_requests(listed)


def run(env, workload, devices=None, **options):
    config = EngineConfig(env.model.name, **{"mode": "colocated"} | options)
    return simulate(build_cluster(env, config, devices), workload)

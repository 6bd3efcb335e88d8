"""`--profile`, ours and DistServe's, and the step logs that one can be fitted to."""

import json
import math

import msgspec

from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError
from splitserve.planning.costs.loading import load_costs
from splitserve.planning.profiler.step_logs import fit_to_logs, read_logs
from splitserve.planning.simulator.bounds import cluster_bound
from splitserve.planning.simulator.placement import SimulationEnv, build_cluster
from splitserve.planning.simulator.run import simulate
from splitserve.planning.simulator.traffic import mean_request
from splitserve.protocol import step_log
from splitserve.protocol.step_shape import decode_shape, prefill_shape
from tests.fuzz.harness import Target, written
from tests.fuzz.mutation import mutate_json, mutate_json_lines
from tests.fuzz.targets.models import toy_model
from tests.planning.costs.parts import profile_of
from tests.planning.simulator.toys import workload_of

ENTRY = {
    "decoding_large_small_bs_threshold": 95,
    "prefill": [18.0, 0.1, 7e-06],
    "decoding_smallbs": [20.0, 0.0006, 0.04],
    "decoding_largebs": [7.0, 0.0006, 0.16],
}
CONFIG = EngineConfig("toy", mode="split", kv_cache_tokens=256)
WORKLOAD = workload_of((0.0, 20, 3), (0.5, 40, 2))


def _model():
    return msgspec.structs.replace(toy_model(), name="toy")


def use_profile(path):
    costs = load_costs(path, CONFIG, _model())
    "".join((costs.label, *costs.notes)).encode()
    for layout in filter(costs.supports, (Layout(), Layout(2, 2))):
        for shape in (decode_shape(1, 1), prefill_shape(4096)):
            assert 0 < sum(stage(shape) for stage in costs.stages(layout)) < math.inf
    cluster = build_cluster(SimulationEnv(_model(), costs), CONFIG)
    rate = cluster_bound(cluster, mean_request(WORKLOAD, True)).rate
    assert 0 < rate < math.inf
    if rate > 0.1:  # a slow machine is slow to simulate, too
        assert all(outcome.ttft_s >= 0 for outcome in simulate(cluster, WORKLOAD).results)


def read_profile(data, folder):
    use_profile(written(folder, "profile.json", data))


def profiles():
    on_cpu = msgspec.to_builtins(profile_of(_model()))
    on_gpu = on_cpu | {"hardware": on_cpu["hardware"] | {"device": "cuda"}, "notes": ["a note"]}
    return [json.dumps(profile).encode() for profile in (on_cpu, on_gpu)]


def read_step_log(data, folder):
    """What is fitted and saved must be a profile that loads."""
    written(folder, "a" + step_log.STEP_LOG_SUFFIX, data)
    profile = fit_to_logs(read_logs(folder), profile_of(_model()))
    assert msgspec.json.decode(msgspec.json.encode(profile), type=type(profile))


def step_logs():
    header = step_log.StepLogHeader(
        subject=step_log.ProfiledModel.of(_model(), "bfloat16"),
        instance="decode-0",
        layout=Layout(),
        device="cpu",
        backend="native-avx2",
    )
    shapes = [decode_shape(1 + n // 4, 10 + n) for n in range(20)] + [prefill_shape(99)]
    logged = [
        step_log.LoggedStep(0.02 * n, 0.01 + 1e-3 * shape.tokens, 2, shape)
        for n, shape in enumerate(shapes)
    ]
    return [b"".join(msgspec.json.encode(line) + b"\n" for line in (header, *logged))]


TARGETS = {
    "profile": Target(profiles, mutate_json, read_profile, ConfigError),
    "distserve-profile": Target(
        lambda: [json.dumps({"org/toy": {"1": ENTRY, "2": ENTRY}}).encode()],
        mutate_json,
        read_profile,
        ConfigError,
        200,
    ),
    "step-log": Target(step_logs, mutate_json_lines, read_step_log, ConfigError, 200),
}

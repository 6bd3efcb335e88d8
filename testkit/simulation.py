"""Hardware for the simulator to run on."""

import dataclasses

import msgspec

from splitserve.config.engine import EngineConfig
from splitserve.models.loader.source import find_model
from splitserve.planning.costs.loading import load_costs
from splitserve.planning.simulator.placement import SimulationEnv


def make_env(model: str, profile: str) -> SimulationEnv:
    """On GPUs the front end takes no time, as if there were enough routers."""
    source = find_model(model, dummy_weights=True)
    costs = load_costs(profile, EngineConfig(model), source)
    if costs.hardware.device == "cuda":
        free = {"request_s": 0.0, "prompt_token_s": 0.0, "output_token_s": 0.0}
        costs = dataclasses.replace(costs, host=msgspec.structs.replace(costs.host, **free))
    return SimulationEnv(source, costs)

"""Ranks take the GPUs that Ray assigns. Ray only counts GPUs, so it can be told of absent ones."""

import json
from types import SimpleNamespace

import pytest

from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError
from splitserve.runtime.launchers.ray.reservations import Node, check_cluster, gpu_demand

# The deployment gets as far as opening each GPU, which notes what it was given and gives up.
NOTE_THE_GPU = """
import importlib.abc, importlib.util, json, os, sys, time

class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if name == "splitserve.worker.loading":
            return importlib.util.spec_from_loader(name, self)

    def exec_module(self, module):
        module.load_worker = note

def note(launch, *_):
    folder, visible = os.path.dirname(__file__), os.environ["CUDA_VISIBLE_DEVICES"]
    with open(f"{folder}/placements", "a") as placements:
        print(json.dumps([visible.split(",")[launch.gpu], launch.gpu_sharers]), file=placements)
    while len(open(f"{folder}/placements").readlines()) < 2:
        time.sleep(0.1)
    raise RuntimeError("both placements are noted")

sys.meta_path.insert(0, Finder())
"""
START = """
import sys, ray
from splitserve import LLM

ray.init(num_cpus=1, num_gpus=int(sys.argv[2]), include_dashboard=False)
LLM(sys.argv[1], launcher="ray", device="cuda")
"""


def demand(sizes, *gpus):
    nodes = [Node(str(n), "host", {"GPU": count}, {}) for n, count in enumerate(gpus)]
    chosen = gpu_demand([SimpleNamespace(layout=Layout(size)) for size in sizes], nodes)
    check_cluster(sum(sizes), chosen, nodes)
    return chosen.reserved


def test_gpus_are_shared_only_by_single_ranks_and_only_if_there_are_too_few():
    assert [demand([1, 1], 2), demand([1, 1], 1), demand([1] * 5, 1, 1)] == [1, 0.5, 0.3333]
    assert demand([2, 2], 2, 2) == 1
    with pytest.raises(ConfigError, match=r"3 ranks need 3 GPU .* has 2 .* parallel sizes$"):
        demand([2, 1], 2)
    with pytest.raises(ConfigError, match="has 0"):
        demand([1, 1], 0)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("gpus", "env", "placements"),
    [
        (1, {}, [["5", 2], ["5", 2]]),
        (2, {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}, [["3", 1], ["5", 1]]),
    ],
)
def test_a_rank_is_given_its_gpu_and_how_many_share_it(machine, tiny_llama, gpus, env, placements):
    (machine.folder / "sitecustomize.py").write_text(NOTE_THE_GPU)
    env = env | {"PYTHONPATH": str(machine.folder), "TRITON_INTERPRET": "0"}
    env["CUDA_VISIBLE_DEVICES"] = "5,3"
    with machine.python("-c", START, tiny_llama, gpus, env=env) as program:
        program.wait_for_log("WorkerError: .*both placements are noted", 180)
        program.wait(90)
    noted = (machine.folder / "placements").read_text().splitlines()
    assert sorted(map(json.loads, noted)) == placements

"""Finding GPUs, sharing them out and pairing them, against a driver that only pretends."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from splitserve.backends.base import ModelSetup
from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.config.scheduler import SchedulerConfig
from splitserve.errors import ConfigError
from splitserve.models.loader.source import find_model
from splitserve.models.sharding import shard_of
from splitserve.protocol.instance_info import GpuReach, KVEndpoint
from splitserve.runtime.resolve_config import resolve_config
from splitserve.runtime.resources import gpus
from splitserve.runtime.resources.gpus import Gpus, place_on_gpus
from splitserve.runtime.router.transport_check import transports_in_use
from splitserve.worker.kv import sizing
from testkit.checkpoints import make_model
from tests.backends.cuda.shapes import LLAMA_8B, llama_8b
from tests.planning.costs.parts import QWEN3_30B, model_of

GIB = 1 << 30
# Two GPUs, one allocation at 0x7f0000000000, and the signatures of NVIDIA's cuda.h.
DRIVER = r"""
#include <stdlib.h>
#include <string.h>
typedef unsigned long long address;
typedef struct { char reserved[64]; } handle;
static int visible;
int pretending_is_initialised(void) { return visible; }
int cuInit(unsigned flags) {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  visible = !list || strchr(list, ',') ? 2 : *list != 0;
  return visible ? 0 : 100;
}
int cuDeviceGetCount(int* count) { *count = visible; return 0; }
int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
int cuGetErrorString(int code, const char** text) {
  *text = code == 100 ? "no CUDA-capable device is detected" : "invalid argument";
  return 0;
}
int cuMemGetAddressRange_v2(address* base, size_t* size, address at) {
  *base = 0x7f0000000000; *size = 1ull << 36;
  return at - *base >= *size;
}
int cuIpcGetMemHandle(handle* out, address base) { memcpy(out->reserved + 56, &base, 8); return 0; }
int cuIpcOpenMemHandle_v2(address* base, handle given, unsigned flags) {
  memcpy(base, given.reserved + 56, 8);
  return flags != 1 || !*base;
}
"""


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    """Runs a script that can load the pretence, and returns what it printed as JSON."""
    folder = tmp_path_factory.mktemp("driver")
    build = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", "-xc", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    env["LD_LIBRARY_PATH"] = str(folder)
    return lambda script: json.loads(
        subprocess.check_output([sys.executable, "-c", script], env=env)
    )


def test_gpus_are_counted_without_torch_or_cuda_and_a_late_variable_is_honoured(with_driver):
    counts, initialised, has_torch = with_driver("""
import ctypes, json, os, sys
import splitserve.runtime.deployment, splitserve.runtime.rank.main, splitserve.backends.cpu.backend
from splitserve.runtime.resources.gpus import find_gpus
counts = [find_gpus()]
for os.environ["CUDA_VISIBLE_DEVICES"] in ("1", ""):
    counts.append(find_gpus())
initialised = ctypes.CDLL("libcuda.so.1").pretending_is_initialised()
print(json.dumps([counts, initialised, "torch" in sys.modules]))
""")
    why = "no CUDA-capable device is detected (cuInit), with CUDA_VISIBLE_DEVICES=''"
    assert counts == [[2, "", [12, 4]], [1, "", [12, 4]], [0, why, None]]
    assert not initialised
    assert not has_torch


@pytest.mark.parametrize(("cuda", "is_usable"), [("13.0", False), ("12.8", True), ("11.8", True)])
def test_a_driver_that_is_too_old_for_torch_is_not_used(
    with_driver, tiny_llama, tmp_path, cuda, is_usable
):
    for name in ("torch/__init__.py", "torch/lib/libtorch_cuda.so", "triton/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "torch/version.py").write_text(f"cuda: str | None = {cuda!r}")
    auto, by_name, warnings = with_driver(f"""
import json, logging, os, sys
sys.path.insert(0, {str(tmp_path)!r})
os.environ |= {{"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "0"}}
from splitserve import ConfigError
from splitserve.models.loader.source import find_model
from splitserve.runtime.resources.gpus import fitted_to_gpus
from splitserve.runtime.resolve_config import resolve_config
from splitserve.config.engine import EngineConfig
warnings = []
logging.getLogger("splitserve").addFilter(lambda record: warnings.append(record.getMessage()))
def devices(device):
    config = fitted_to_gpus(EngineConfig({str(tiny_llama)!r}, device=device))
    roles = config.instance_roles()
    try:
        return [e.device for e in resolve_config(config, find_model(config.model), roles)]
    except ConfigError as error:
        return str(error)
print(json.dumps([devices("auto"), devices("cuda"), warnings]))
""")
    if is_usable:
        assert (auto, by_name, warnings) == (["cuda"], ["cuda"], [])
        return
    assert auto == ["cpu", "cpu"]
    [warning] = warnings
    for said in (warning, by_name):
        assert "runs CUDA 12.4 at most, and this torch is built for CUDA 13.0; update" in said


def test_a_handle_carries_an_address_within_a_larger_allocation(with_driver):
    address, error = with_driver("""
import json
from splitserve.backends.cuda.driver import Driver, DriverError
driver = Driver()
handle, offset = driver.export(0x7F0000000000 + 2**33)
try:
    driver.open(bytes(64))
except DriverError as error:
    print(json.dumps([driver.open(handle) + offset, str(error)]))
""")
    assert (address, error) == (0x7F0000000000 + 2**33, "invalid argument (cuIpcOpenMemHandle_v2)")


@pytest.mark.parametrize(
    ("sizes", "count", "placements"),
    [
        ([1, 1], 1, [(0, 2), (0, 2)]),
        ([1, 1], 8, [(0, 1), (1, 1)]),
        ([2, 2], 2, [(0, 2), (1, 2), (0, 2), (1, 2)]),
        ([2, 2], 3, [(0, 2), (1, 1), (2, 1), (0, 2)]),
    ],
)
def test_instances_share_gpus_only_when_there_are_too_few(sizes, count, placements):
    assert place_on_gpus(sizes, count) == placements


@pytest.mark.parametrize(
    ("count", "options", "instances"),
    [
        (1, {}, 1),
        (2, {}, 2),
        (2, {"tensor_parallel_size": 2}, 1),
        (1, {"instances": 2}, 2),
        (1, {"mode": "split"}, 2),
        (1, {"device": "cpu"}, 2),
        (0, {}, 2),
    ],
)
def test_auto_mode_shares_no_gpu_unless_it_is_told_to(count, options, instances, monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", lambda: Gpus(count))
    monkeypatch.setattr(gpus, "missing_software", lambda: None)
    assert len(gpus.fitted_to_gpus(EngineConfig("model", **options)).instance_roles()) == instances


@pytest.fixture
def resolved(tiny_llama, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")

    def resolved(count, missing=None, **options):
        monkeypatch.setattr(gpus, "find_gpus", lambda: Gpus(count, "there is none"))
        monkeypatch.setattr(gpus, "missing_software", lambda: missing)
        config = EngineConfig(tiny_llama, **options)
        return resolve_config(config, find_model(tiny_llama), config.instance_roles())[0]

    return resolved


def test_a_gpu_is_the_default_and_sizes_its_own_pool(resolved):
    chosen = resolved(1, dtype="float16")
    assert (chosen.device, chosen.backend, chosen.dtype) == ("cuda", "triton", "float16")
    assert (chosen.cache.num_blocks, chosen.transports) == (None, ("cuda-ipc", "shm", "tcp"))


def test_the_cpu_is_used_if_asked_for_or_if_the_gpu_cannot_be(resolved, caplog):
    for options in ({"device": "cpu"}, {"backend": "native"}, {"missing": "no Triton"}):
        assert resolved(1, **options).backend == "native"
    assert caplog.messages == ["using the CPU, although there is a GPU: no Triton"]


@pytest.mark.parametrize(
    ("count", "options", "complaint"),
    [
        (0, {"device": "cuda"}, "needs a GPU: there is none"),
        (0, {"backend": "triton"}, "needs a GPU.*TRITON_INTERPRET=1"),
        (0, {"transport": "cuda-ipc"}, "cuda-ipc needs GPUs"),
        (1, {"decode_tp": 2}, "TP 2 x PP 1 needs 2 GPUs, one for each rank, and .* shows 1"),
        (3, {"prefill_tp": 2, "prefill_pp": 2}, "needs 4 GPUs"),
        (1, {"device": "cuda", "backend": "native"}, "only on a CPU"),
        (1, {"backend": "triton", "missing": "no Triton"}, "can't be used: no Triton"),
    ],
)
def test_what_the_gpus_cannot_do_is_refused_before_anything_starts(
    resolved, count, options, complaint
):
    with pytest.raises(ConfigError, match=complaint):
        resolved(count, **options)


def pair(transports, **theirs):
    ours = GpuReach(id="a", ipc_namespace=1, out_of_reach=("far",))
    return [
        SimpleNamespace(
            id=role,
            role=role,
            layout=Layout(),
            transports=transports,
            endpoints=[KVEndpoint(machine="m", addresses=dict.fromkeys(transports, "x"), gpu=gpu)],
        )
        for role, gpu in (("prefill", msgspec.structs.replace(ours, **theirs)), ("decode", ours))
    ]


@pytest.mark.parametrize("gpu", ["a", "near"])
def test_gpus_within_reach_use_cuda_ipc(gpu, caplog):
    assert transports_in_use(LLAMA_8B, pair(("cuda-ipc", "shm", "tcp"), id=gpu)) == "cuda-ipc"
    assert not caplog.messages


@pytest.mark.parametrize(
    ("theirs", "why"),
    [({"id": "far"}, "no peer-to-peer access"), ({"ipc_namespace": 2}, "no IPC namespace")],
)
def test_gpus_out_of_reach_fall_back_or_are_refused_and_the_reason_is_given(theirs, why, caplog):
    assert transports_in_use(LLAMA_8B, pair(("cuda-ipc", "shm", "tcp"), **theirs)) == "shm"
    assert "over shm" in caplog.text
    assert why in caplog.text
    with pytest.raises(ConfigError, match=f"--transport cuda-ipc can't carry .*{why}"):
        transports_in_use(LLAMA_8B, pair(("cuda-ipc",), **theirs))


def setup_of(model, layout=Layout(), rank=0):  # noqa: B008
    scheduler = SchedulerConfig(max_num_batched_tokens=2048, max_num_seqs=256)
    limits = {"max_model_len": 8192, "scheduler": scheduler}
    shard = shard_of(model, layout, rank)
    return ModelSetup(model=model, shard=shard, dtype="bfloat16", block_size=16, **limits)


def test_the_weights_of_the_ranks_add_up_to_the_published_size():
    parameters, norms = 8_030_261_248, 65 * 4096
    for layout in (Layout(), Layout(4, 3)):
        ranks = [setup_of(LLAMA_8B, layout, rank) for rank in range(layout.size)]
        assert sum(map(sizing.weight_bytes, ranks)) == 2 * (parameters - norms)


LLAMA_70B = llama_8b(hidden_size=8192, mlp_size=28672, num_layers=80, num_heads=64)


@pytest.mark.parametrize(
    ("model", "gib", "sharers", "complaint"),
    [
        (LLAMA_8B, 24, 2, r"15\.0 GiB of weights.* 10\.8 GiB .*2 ranks.*--mode colocated"),
        (LLAMA_70B, 80, 1, r"131\.4 GiB of weights.* 72\.0 GiB .*-size 2 .*-size 1, on 2 such"),
        (LLAMA_70B, 16, 1, r"--tensor-parallel-size 7 --pipeline-parallel-size 2, on 14 such"),
        (LLAMA_8B, 2, 1, "no layout would fit"),
    ],
    ids=["shared", "wide", "deep", "hopeless"],
)
def test_a_model_that_does_not_fit_is_refused_with_a_layout_that_would(
    model, gib, sharers, complaint
):
    with pytest.raises(ConfigError, match=complaint):
        sizing.check_weights_fit(
            setup_of(model), sizing.GpuMemoryBudget(gib * GIB, 0.9, sharers), gib * GIB
        )


def test_uneven_experts_add_up_and_the_first_ranks_hold_more(tmp_path):
    model = model_of(tmp_path, QWEN3_30B).spec
    whole = sizing.weight_bytes(setup_of(model))
    layout, expert_bytes = Layout(dp=3, expert_parallel=True), 48 * 3 * 2048 * 768 * 2
    assert whole == pytest.approx(2 * 30_532_122_624, rel=1e-4)
    assert [sizing.weight_bytes(setup_of(model, layout, rank)) for rank in range(3)] == [
        whole - (128 - held) * expert_bytes for held in (43, 43, 42)
    ]


def test_expert_parallelism_is_among_the_ways_out(tmp_path):
    setup = setup_of(model_of(tmp_path, QWEN3_30B).spec, Layout(dp=2))
    ways = (
        r"DP 2, 29\.9 GiB of weights.* --tensor-parallel-size 4 --pipeline-parallel-size 1 "
        r"--data-parallel-size 1, on 4 such .*, or with .* --enable-expert-parallel, on 4 such"
    )
    with pytest.raises(ConfigError, match=ways):
        sizing.check_weights_fit(setup, sizing.GpuMemoryBudget(24 * GIB, 0.9, 1), 24 * GIB)


def test_a_gpu_that_others_have_filled_is_refused_before_the_weights_are_read():
    setup, share = setup_of(LLAMA_8B), sizing.GpuMemoryBudget(80 * GIB, 0.9, 1)
    sizing.check_weights_fit(setup, share, 16 * GIB)
    with pytest.raises(ConfigError, match=r"need 29\.9 GiB, and only 16\.0 GiB"):
        sizing.check_weights_fit(replace(setup, dtype="float32"), share, 16 * GIB)


@pytest.mark.parametrize("full_layers", [8, 4, 6])
def test_a_pool_fills_its_budget_however_many_cache_groups_there_are(tmp_path, full_layers):
    sliding = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": full_layers}
    model = find_model(make_model(tmp_path, "qwen2", num_hidden_layers=8, **sliding)).spec
    setup, budget = setup_of(model), sizing.GpuMemoryBudget(80 * GIB, 0.9, 1)
    pool = setup.pool_shape(sizing.pool_blocks(setup, budget, 0, None))
    assert 70 * GIB < pool.size_bytes < budget.size_bytes

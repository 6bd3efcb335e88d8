"""Whole deployments give transformers' tokens through the Triton kernels."""

import os
import signal

import httpx
import pytest

from splitserve.errors import WorkerError
from testkit.checkpoints import make_model, random_prompt, write_llama_8b
from testkit.oracle import oracle
from testkit.server import COMMAND, Program, wait_until
from tests.end_to_end.test_layouts import check_alone_and_crowded, layouts
from tests.support.devices import DEVICES, gpu_count
from tests.support.engine import Engine

PROMPTS = [random_prompt(length, "triton") for length in (1, 19, 40)]


@pytest.fixture(params=DEVICES)
def where(request):
    return {"interpreter": "cpu", "gpu": "cuda"}[request.param]


def start(where, model, gpus=1, **options):
    if where == "cuda" and gpu_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    options = {"kv_cache_tokens": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 24} | options
    return Engine(model, backend="triton", device=where, **options)


@pytest.mark.heavy
def test_the_command_serves_a_split_deployment_and_says_how_kv_moves(small_llama):
    flags = ("--backend", "triton", "--device", "cpu", "--port", 0)
    with Program(*COMMAND, "serve", small_llama, "--mode", "split", *flags) as server:
        server.wait_for_log("staged through host memory, over shm, because .* not both on GPUs")
        url = server.wait_for_log(r"http://127\.0\.0\.1:\d+")[0]
        wait_until(lambda: httpx.get(f"{url}/health").is_success, "the server", 120)
        body = {"prompt": PROMPTS[1], "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        reply = httpx.post(
            f"{url}/v1/completions", json=body | {"return_token_ids": True}, timeout=120
        )
        status = httpx.get(f"{url}/status").json()
    assert reply.json()["choices"][0]["token_ids"] == oracle(small_llama).greedy(PROMPTS[1], 6)
    assert [each["backend"] for each in status["instances"]] == ["triton", "triton"]
    assert status["handoffs"]["transport"] == "shm"


@pytest.mark.parametrize(("pairing", "transport"), [("1x2 2x1", "auto"), ("2x1 2x2", "tcp")])
def test_tensor_and_pipeline_layouts_are_exact(where, small_llama, pairing, transport):
    options = layouts(pairing)
    gpus = options["decode_tp"] * options["decode_pp"]
    with start(where, small_llama, gpus, transport=transport, **options) as engine:
        check_alone_and_crowded(engine, PROMPTS, 5)


def test_data_parallel_groups_are_exact(where, tmp_path):
    model = make_model(tmp_path, "mixtral", num_hidden_layers=2, num_local_experts=3)
    options = layouts("1x2x2 1x1x2") | {"enable_expert_parallel": True, "max_num_seqs": 4}
    with start(where, model, 4, **options) as engine:
        check_alone_and_crowded(engine, [PROMPTS[0], PROMPTS[0] * 3, PROMPTS[1]], 3)


def test_an_instance_that_plans_ahead_swaps_stops_and_samples_as_defined(where, small_llama):
    # Long enough for the requests to overlap, in a pool that holds little more than one.
    count = 14 if where == "cpu" else 150
    prompts = [random_prompt(3, seed) for seed in range(2)]
    right = [oracle(small_llama).greedy(prompt, count) for prompt in prompts]
    sampling = {"temperature": 0.9, "top_p": 0.9, "seed": 3, "frequency_penalty": -2.0}
    options = {
        "mode": "colocated",
        "kv_cache_tokens": count + 6,
        "block_size": 4,
        "swap_space": 0.001,
        "speculation": False,  # or it would not always plan ahead
    }
    with (
        start(where, small_llama, **options) as engine,
        Engine(small_llama, mode="colocated", device="cpu") as on_cpu,
    ):
        assert engine.generate(prompts, count) == right
        [status] = engine.clean_status().instances
        assert status.preemptions > 0
        assert status.prompt_tokens_computed == 6  # so it was swapped, not computed again
        stopped = right[0][: right[0].index(right[0][1]) + 1]
        assert engine.generate(prompts[:1], 8, stop=(stopped[-1],)) == [stopped]
        sampled = engine.generate(prompts, 5, **sampling)
        assert sampled == on_cpu.generate(prompts, 5, **sampling)
        engine.clean_status()


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["cuda-ipc", "shm", "tcp"])
def test_both_roles_share_one_gpu(tiny_llama, transport, monkeypatch):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    gpu_count()  # remembered, before the variable hides the others
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)
    with start("cuda", tiny_llama, transport=transport) as engine:
        check_alone_and_crowded(engine, [random_prompt(1 + 5 * n, "gpu") for n in range(24)], 20)
        assert engine.status().handoffs.transport == transport


@pytest.mark.gpu
def test_a_gpu_instance_outlives_the_peer_whose_pool_it_mapped(tiny_llama):
    right = [oracle(tiny_llama).greedy(prompt, 8) for prompt in PROMPTS]
    with start("cuda", tiny_llama) as engine:
        assert engine.generate(PROMPTS, 8) == right
        [pid] = engine.instance("prefill").pids
        os.kill(pid, signal.SIGKILL)
        assert engine.generate(PROMPTS, 8) == right
        assert engine.instance("decode").restarts == 0


@pytest.fixture
def llama_8b(tmp_path):
    return write_llama_8b(tmp_path)


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_an_8b_model_fills_its_share_of_the_gpu_and_serves(llama_8b):
    import torch

    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(0)
    if total_bytes < 60 << 30:
        pytest.skip("needs room for two copies of 16 GB")
    with Engine(llama_8b, load_format="dummy", gpu_memory_utilization=0.8) as engine:
        prompts = [random_prompt(4096, seed) for seed in range(8)]
        assert [len(output) for output in engine.generate(prompts, 32)] == [32] * 8
        assert engine.clean_status().handoffs.completed == 8
        assert 0.72 < (free_bytes - torch.cuda.mem_get_info(0)[0]) / total_bytes < 0.82


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("act_order", [False, True])
def test_a_4_bit_8b_model_serves_in_less_memory_than_its_floats_would_take(tmp_path, act_order):
    import torch

    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": act_order}
    model = write_llama_8b(tmp_path, quantization_config=scheme)
    share = (14 << 30) / torch.cuda.mem_get_info(0)[1]
    if share > 0.8:
        pytest.skip("needs room for 14 GiB")
    options = {"mode": "colocated", "max_model_len": 4096, "gpu_memory_utilization": share}
    with Engine(model, load_format="dummy", **options) as engine:
        prompts = [random_prompt(length, "packed") for length in (1, 40, 300, 3000)]
        assert [len(output) for output in engine.generate(prompts, 32)] == [32] * 4


@pytest.mark.gpu
def test_an_8b_model_is_refused_a_share_that_is_too_small(llama_8b):
    engine = Engine(llama_8b, load_format="dummy", mode="colocated", gpu_memory_utilization=0.08)
    with pytest.raises(WorkerError, match=r"does not fit.* 15\.0 GiB of weights"), engine:
        pass

"""Weights are packed once on a machine, and never change under a running deployment."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from splitserve.errors import WorkerError
from splitserve.models.loader.source import find_model
from splitserve.models.loader.version import weights_version
from testkit.checkpoints import make_llama, random_prompt
from testkit.oracle import oracle
from testkit.server import wait_until
from tests.support.engine import Engine

TOKENS = "model.embed_tokens.weight"
MEMFD = "/memfd:splitserve-weights"
PROMPT = random_prompt(40, "weights")


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    return Path(make_llama(tmp_path_factory.mktemp("other"), seed=1), "model.safetensors")


@pytest.fixture
def weights(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"), "model.safetensors")


def mapped_weights(pid):
    """The inode of the one file of packed weights that it maps, which is read-only."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    [(_, permissions, _, _, inode, *_)] = [line.split() for line in lines if MEMFD in line]
    assert "w" not in permissions
    return int(inode)


def held_weights():
    with os.scandir("/proc/self/fd") as fds:
        return {os.stat(fd).st_ino for fd in fds if os.readlink(fd).startswith(MEMFD)}


def kill(engine, *victims):
    for victim in victims:
        os.kill(victim.pids[0], signal.SIGKILL)

    def replaced():
        now = {each.id: each for each in engine.status().instances}
        return all(now[each.id].restarts > each.restarts for each in victims)

    wait_until(replaced, "replacements to start", 60)


def wait_until_ready(engine):
    wait_until(
        lambda: all(each.state == "ready" for each in engine.status().instances), "instances", 90
    )


@pytest.mark.parametrize("mode", ["split", "auto"])
def test_replacements_serve_the_original_weights(tiny_llama, weights, other_weights, mode):
    with Engine(weights.parent, mode=mode) as engine:
        if mode == "split":
            os.replace(shutil.copy(other_weights, weights.parent / "new"), weights)
        else:
            weights.write_bytes(other_weights.read_bytes())
        stream = engine.submit(PROMPT, 600)
        stream.wait_for_tokens(3)
        kill(engine, *engine.status().instances)
        wait_until_ready(engine)
        oracle(tiny_llama).assert_greedy(PROMPT, stream.result(), 600)

        weights.unlink()
        kill(engine, engine.status().instances[-1])
        wait_until_ready(engine)
        prompt = random_prompt(40, "after")
        assert engine.generate([prompt], 8) == [oracle(tiny_llama).greedy(prompt, 8)]


def test_ranks_with_the_same_shard_map_one_sealed_copy_until_the_deployment_closes(tiny_llama):
    def mapped():
        return [list(map(mapped_weights, each.pids)) for each in engine.status().instances]

    layouts = {"prefill_tp": 2, "prefill_pp": 2, "decode_tp": 2, "decode_pp": 2}
    before = held_weights()
    with Engine(tiny_llama, quantization="int8", **layouts) as engine:
        prefill, decode = mapped()
        assert prefill == decode
        assert len(set(prefill)) == 4
        assert held_weights() - before == set(prefill)
        with os.scandir("/proc/self/fd") as fds:
            held = next(fd.path for fd in fds if os.readlink(fd).startswith(MEMFD))
        with pytest.raises(PermissionError), open(held, "r+b", buffering=0) as file:
            file.write(b"x")

        tokens = engine.generate([PROMPT], 8)
        kill(engine, engine.instance("decode"))
        wait_until_ready(engine)
        assert mapped() == [prefill, decode]
        assert engine.generate([PROMPT], 8) == tokens
    assert held_weights() == before


def test_every_layout_and_copy_reports_the_version_of_the_files(tiny_llama, weights):
    with Engine(weights.parent, prefill_tp=2) as engine:
        members = engine.deployment._instances.values()
        versions = {member.info.fingerprint.weights_version for member in members}
        assert versions == {engine.status().weights_version}
    assert versions == {weights_version(find_model(tiny_llama))}


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.heavy)])
def test_a_replacement_that_reads_the_files_takes_only_the_originals(
    tiny_llama, weights, other_weights, backend
):
    original, expected = weights.read_bytes(), [oracle(tiny_llama).greedy(PROMPT[:4], 2)]
    with Engine(weights.parent, mode="colocated", backend=backend) as engine:
        with weights.open("r+b") as file:
            file.write(other_weights.read_bytes())
        assert engine.generate([PROMPT[:4]], 2) == expected
        kill(engine, *engine.status().instances)
        for _ in ("one that waits for the replacement", "one that comes after its failure"):
            with pytest.raises(WorkerError, match="the checkpoint changed"):
                engine.generate([PROMPT[:4]], 2)
        weights.write_bytes(original)
        wait_until_ready(engine)
        assert engine.generate([PROMPT[:4]], 2) == expected


@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_a_tied_config_whose_head_differs_in_its_last_rows_uses_the_head(tiny_llama, weights, form):
    tensors = {name: tensor.copy() for name, tensor in load_file(weights).items()}
    tensors["lm_head.weight"] = tensors[TOKENS].copy()
    tensors["lm_head.weight"][-16:] *= 5
    save_file(tensors, weights, {"format": "pt"})
    expected = oracle(weights.parent).greedy(PROMPT, 16)
    assert expected != oracle(tiny_llama).greedy(PROMPT, 16)
    if form == "bin":
        import torch

        state = {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}
        torch.save(state, weights.parent / "pytorch_model.bin")
        weights.unlink()
    with Engine(weights.parent) as engine:
        assert engine.generate([PROMPT], 16) == [expected]

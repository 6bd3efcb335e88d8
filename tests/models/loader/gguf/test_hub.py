"""`REPO:QUANT`, against a small hub on loopback."""

import pytest

from splitserve.models.loader.source import find_model
from splitserve.models.loader.version import weights_version
from tests.models.loader.test_hub import COMMIT, NAME, hub  # noqa: F401


@pytest.fixture
def repository(hub, model, tmp_path):  # noqa: F811
    hub.folder = tmp_path / "repository"
    (hub.folder / "Q4_K_M").mkdir(parents=True)
    model.write(hub.folder / "Q4_K_M" / "tiny-Q4_K_M.gguf", split_max_tensors=20)
    del model.tensors["blk.1.ffn_down.weight"]
    model.write(hub.folder / "tiny-Q8_0.gguf")
    for name in ("mmproj-Q4_K_M.gguf", "config.json"):
        (hub.folder / name).write_text("{}")
    return hub


def test_only_a_quants_parts_are_fetched_and_then_found_offline(repository):
    local = find_model(repository.folder / "Q4_K_M")
    assert repository.find(f"{NAME}:q4_k_m", VERSION="1") == f"{weights_version(local)} 0"
    assert repository.sent == {f"Q4_K_M/tiny-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)}
    repository.requests.clear()
    assert repository.find(f"{NAME}:Q4_K_M") == local.digest
    assert not repository.requests


@pytest.mark.heavy
def test_a_wrong_quant_gets_the_choices_and_a_wrong_model_is_refused_by_its_header(repository):
    for name in (NAME, f"{NAME}:Q5_0"):
        assert repository.find(name).endswith(f"give {NAME}:QUANT, with one of Q4_K_M, Q8_0")
    assert repository.find(f"{NAME}:Q8_0").startswith(f"{NAME}/tiny-Q8_0.gguf: the file lacks")
    assert not repository.cached.exists()


@pytest.mark.heavy
def test_dummy_weights_need_only_the_headers(repository):
    digest = find_model(repository.folder / "Q4_K_M", dummy_weights=True).digest
    assert repository.find(f"{NAME}:Q4_K_M", dummy=True) == digest
    assert repository.find(f"{NAME}:Q4_K_M", dummy=True, HF_HUB_OFFLINE="1") == digest
    assert not repository.cached.exists()


@pytest.mark.heavy
def test_another_node_fetches_the_same_commit(repository, tmp_path):
    options = {"download_dir": str(tmp_path / "cache")}
    folder = repository.find(f"{NAME}:Q4_K_M", options=options, AS_ANOTHER_NODE="1")
    assert folder == f"{tmp_path}/cache/models--acme--tiny/snapshots/{COMMIT}/Q4_K_M"
    assert any(f"/revision/{COMMIT}" in request for request in repository.requests)

"""A family that needs no new op takes one file, and its line in `FAMILIES`."""

from splitserve.models.families import FAMILIES
from testkit.checkpoints import make_model
from tests.backends.compare import check_alone
from tests.models.example_family import QWEN2_MOE
from tests.support.ranks import REFERENCE, Ranks


def test_a_new_family_gives_transformers_logits_with_no_other_edit(monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "qwen2_moe", QWEN2_MOE)
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
    model = make_model(tmp_path, "qwen2_moe", num_experts=6, mlp_only_layers=[1], **sizes)
    check_alone(Ranks(REFERENCE, model, tp=2, pp=2, expert_parallel=True), model, "float32", [9, 1])

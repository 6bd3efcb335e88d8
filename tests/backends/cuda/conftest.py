import importlib.util

import pytest

from testkit.checkpoints import make_llama
from tests.support.devices import DEVICES, make_device

# These import Triton, which `make test` does not install.
if importlib.util.find_spec("triton") is None:
    collect_ignore = ["test_kernels.py", "test_memory.py", "test_matmul.py", "test_steps.py"]
    collect_ignore += ["test_self_check.py", "test_fake_gpu.py", "test_stream_order.py"]
    collect_ignore += ["test_expert_kernels.py", "test_sampling.py", "test_delta_rule.py"]
    collect_ignore += ["test_block_formats.py"]


@pytest.fixture(params=DEVICES)
def device(request):
    return make_device(request.param)


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    """The interpreter's time goes by layers and KV heads. Two ranks share the only one."""
    shape = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1}
    return make_llama(tmp_path_factory.mktemp("small-llama"), hidden_size=48, **shape)

import pytest

from splitserve import LLM


@pytest.fixture(scope="package")
def llm(tiny_llama):
    """Split, with so little room to wait that most batches overflow it."""
    with LLM(tiny_llama, dtype="float32", max_waiting_requests=4, max_num_seqs=8) as llm:
        yield llm

import pytest

from splitserve.backends.cpu.isa import ISA_VARIABLE, available_isas


@pytest.fixture(params=available_isas())
def isa(request, monkeypatch):
    """Back ends that the test starts use this instruction set."""
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return request.param


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return request.param

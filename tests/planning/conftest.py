import pytest

from tests.planning.simulator.toys import write_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("a toy's model"))

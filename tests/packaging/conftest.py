import pytest

from tests.packaging.installs import Environment, copy_checkout, link_dependencies


@pytest.fixture(scope="session")
def dependencies(tmp_path_factory):
    return link_dependencies(tmp_path_factory.mktemp("dependencies"))


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "checkout")


@pytest.fixture
def environment(tmp_path, dependencies):
    return Environment(tmp_path / "environment", dependencies)

import pytest


@pytest.fixture(scope="module", autouse=True)
def _local_processes(no_ray_cluster):
    """With a Ray cluster at hand, the package would use it."""

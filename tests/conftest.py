import pytest

from tests.support.isolation import is_isolated


def pytest_collection_modifyitems(config, items):
    """These run only in a namespace, where `tests/transport/test_isolated.py` starts them."""
    if not is_isolated():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("isolated")])
        items[:] = [item for item in items if not item.get_closest_marker("isolated")]


@pytest.fixture(scope="module")
def no_ray_cluster(tmp_path_factory):
    """Hides this machine's Ray cluster, if it has one, from the `distserve` package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_TMPDIR", str(tmp_path_factory.mktemp("no-ray")))
        yield

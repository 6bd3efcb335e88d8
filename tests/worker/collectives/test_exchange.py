"""The exchange between data-parallel groups, over each transport for host memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address, Network
from splitserve.models.loader.source import find_model
from splitserve.protocol.launch import RankLaunch
from splitserve.runtime.resolve_config import resolve_config
from splitserve.worker.collectives.rendezvous import Rendezvous
from testkit.checkpoints import make_model

WIDTH = 1000  # so that the largest steps take several rounds of shared memory, which split a row


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return find_model(make_model(tmp_path_factory.mktemp("mixtral"), "mixtral"))


@pytest.mark.parametrize("over_gloo", [False, True], ids=["shm", "gloo"])
def test_each_group_gets_all_rows_and_then_the_ordered_sum_of_its_own(model, over_gloo):
    config = EngineConfig("model", data_parallel_size=3, disable_custom_all_reduce=over_gloo)
    [instance] = resolve_config(config, model, {"alone": "both"})
    where = {"supervisor": Address("127.0.0.1", 1), "network": Network(token="t")}
    meetings = [Rendezvous(RankLaunch(instance=instance, rank=n, **where)) for n in range(3)]
    contacts = [each.contact(where["supervisor"]) for each in meetings]
    random = np.random.default_rng(0)
    with ThreadPoolExecutor(3) as threads:
        exchanges = list(threads.map(lambda each: each.join(contacts)[1], meetings))
        for counts in ([1, 0, 0], [0, 0, 2], [3, 1, 2], [700, 0, 1100]):
            parts = random.standard_normal((3, sum(counts), WIDTH), np.float32)
            cut = np.cumsum(counts)[:-1]
            rows, sums = np.split(parts[0], cut), np.split(parts[0] + parts[1] + parts[2], cut)
            found = threads.map(round_trip, exchanges, rows, parts, [counts] * 3)
            for (everyone, mine), right in zip(found, sums, strict=True):
                assert np.array_equal(everyone, parts[0])
                assert np.array_equal(mine, right)


def round_trip(exchange, rows, part, counts):
    everyone, mine = np.empty_like(part), np.empty_like(rows)
    exchange.dispatch(rows, everyone, counts)
    exchange.combine(part, mine, counts)
    return everyone, mine

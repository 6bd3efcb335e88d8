"""What holds whether or not Ray is installed. None of these starts it."""

import random
import shutil
import subprocess
from types import SimpleNamespace

import msgspec
import pytest

from splitserve import ConfigError, ModelError, __version__
from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address, Network
from splitserve.config.parallel import Layout
from splitserve.models.loader.source import find_model
from splitserve.protocol.launch import RankLaunch
from splitserve.runtime.launchers.ray.actor import ActorLaunch, RankActor, find_copy
from splitserve.runtime.launchers.ray.cluster import choose_cluster, has_running_cluster
from splitserve.runtime.launchers.ray.messages import Prepared, Refused
from splitserve.runtime.launchers.ray.reservations import Node, check_cluster, cpu_demand, place
from splitserve.runtime.resolve_config import resolve_config
from splitserve.runtime.resources.cpu_placement import Cores
from testkit.server import COMMAND
from tests.support.engine import Engine


def install_fake_ray(source, folder, monkeypatch):
    (folder / "ray.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.parametrize(
    ("source", "state"),
    [
        ("raise ModuleNotFoundError(name='ray')", "Ray is not installed"),
        ("raise OSError('bad symbol')", r"Ray is broken \(OSError: bad symbol\)"),
        ("__version__ = '2.9.3'", "2.9.3 is installed"),
    ],
)
def test_an_unusable_ray_names_the_version_and_the_extra(
    source, state, tiny_llama, tmp_path, monkeypatch
):
    install_fake_ray(source, tmp_path, monkeypatch)
    message = rf"needs Ray 2.60 or newer, and {state}; .*splitserve\[ray\]"
    with pytest.raises(ConfigError, match=message), Engine(tiny_llama, launcher="ray"):
        pass


def test_the_local_launcher_never_imports_ray(tiny_llama, tmp_path, monkeypatch):
    install_fake_ray("import os; os._exit(9)", tmp_path, monkeypatch)
    command = [*COMMAND, "generate", tiny_llama, "The harbour", "--mode=colocated"]
    assert subprocess.check_output(command, timeout=120).startswith(b"The harbour")


@pytest.mark.parametrize("address", ["head", "head:0", "head:70000", "ray://head:10001", ""])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigError, match=r"--ray-address is .*HOST:PORT"):
        choose_cluster(address)


def test_an_address_needs_the_ray_launcher():
    with pytest.raises(ConfigError, match="--ray-address needs --launcher ray"):
        EngineConfig("model", ray_address="head:6379")


def test_the_flag_wins_over_the_variable_and_a_dead_cluster_does_not_count(tmp_path, monkeypatch):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "ray_current_cluster").write_text("127.0.0.1:1")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert not has_running_cluster()
    assert choose_cluster(None).address is None

    monkeypatch.setenv("RAY_ADDRESS", "variable:6379")
    assert has_running_cluster()
    assert choose_cluster(None).address == "variable:6379"
    assert choose_cluster("flag:6379").address == "flag:6379"
    assert choose_cluster("local").address is None


def test_another_model_at_the_same_path_is_refused(tiny_llama, tiny_gpt2):
    ours = msgspec.structs.replace(find_model(tiny_llama), folder=tiny_gpt2)
    with pytest.raises(ModelError, match=f"{tiny_gpt2} holds a different model"):
        find_copy(ours)


def test_a_missing_folder_is_not_looked_for_on_the_hub(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_llama, "acme/tiny")
    ours = find_model("acme/tiny")
    shutil.rmtree("acme")
    with pytest.raises(ModelError, match="there is no folder"):
        find_copy(ours)


def prepare(model, **fields):
    instance_config = resolve_config(
        EngineConfig(model), find_model(model), {"decode-0": "decode"}
    )[0]
    launch = RankLaunch(
        instance=instance_config, rank=0, supervisor=Address("head", 1), network=Network(token="t")
    )
    usual = {"version": __version__, "host": "node", "index": 1, "ranks_on_node": 2, "cpus": 8}
    actor, actor_launch = RankActor(), ActorLaunch(launch=launch, threads=None, **usual | fields)
    answer = msgspec.json.decode(
        actor.prepare(msgspec.json.encode(actor_launch)), type=Prepared | Refused
    )
    return answer.text if isinstance(answer, Refused) else actor._launch


@pytest.mark.parametrize(
    ("fields", "threads", "cores"),
    [({}, 4, (4, 5, 6, 7)), ({"cpus": 4}, 2, ()), ({"cpus": 64, "ranks_on_node": 9}, 1, ())],
)
def test_a_rank_takes_its_nodes_address_and_a_share_of_what_was_free(
    fields, threads, cores, tiny_llama, monkeypatch
):
    eight = Cores(tuple((cpu,) for cpu in range(8)))
    monkeypatch.setattr("splitserve.runtime.launchers.ray.actor.find_cores", lambda: eight)
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    launch = prepare(tiny_llama, **fields)
    assert (launch.network.host, launch.threads, launch.cores) == ("node", threads, cores)


def test_a_node_with_another_version_is_refused(tiny_llama):
    assert "install 0.0.1 there" in prepare(tiny_llama, version="0.0.1")


def nodes_of(cpus):
    return [Node(name, name, {"CPU": n}, {"CPU": n}) for name, n in zip("abcd", cpus, strict=False)]


def hosts(layouts, cpus, transports=("shm", "tcp")):
    """For each instance, a letter for each rank's node."""
    instances = [
        SimpleNamespace(id=str(index), layout=Layout(*layout), transports=transports)
        for index, layout in enumerate(layouts)
    ]
    plan = place(instances, cpu_demand(None), nodes_of(cpus))
    return plan and [
        "".join(plan[each.id, rank].host for rank in range(each.layout.size)) for each in instances
    ]


@pytest.mark.parametrize(
    ("layouts", "cpus", "expected"),
    [
        ([(2, 2), (1, 1)], [8, 8], ["aaaa", "b"]),
        ([(2, 2)], [3, 3], ["aabb"]),
        ([(4, 1)], [2, 2], ["aaaa"]),
        ([(1, 2), (4, 1)], [2, 4], ["aa", "bbbb"]),
        ([(2, 2), (2, 1)], [2], ["aaaa", "aa"]),
        ([(6, 1), (1, 1)], [1, 1], ["aaaabb", "b"]),
        ([(1, 1)], [0, 1], ["b"]),
        ([(1, 2, 2)], [3, 3], ["aabb"]),  # groups exchange tokens, so a stage stays whole
        ([(3, 1, 2)], [1, 1], ["aaabbb"]),  # or else each group does
    ],
)
def test_groups_stay_whole_and_ranks_spread_before_they_share(layouts, cpus, expected):
    assert hosts(layouts, cpus) == expected


def test_shared_memory_keeps_both_roles_on_one_node():
    assert hosts([(1, 1), (1, 1)], [4, 8], transports=("shm",)) == ["b", "b"]


def test_an_idle_cluster_takes_exactly_what_is_not_refused():
    draw = random.Random(0)
    for _ in range(500):
        layouts = [(draw.randint(1, 6), draw.randint(1, 3)) for _ in range(2)]
        cpus = [draw.randint(0, 4) for _ in range(draw.randint(1, 4))]
        ranks = sum(tp * pp for tp, pp in layouts)
        if placed := hosts(layouts, cpus):
            check_cluster(ranks, cpu_demand(None), nodes_of(cpus))
            assert all("".join(placed).count(n.id) <= 4 * n.free["CPU"] for n in nodes_of(cpus))
        else:
            with pytest.raises(ConfigError, match=f"{ranks} ranks need"):
                check_cluster(ranks, cpu_demand(None), nodes_of(cpus))

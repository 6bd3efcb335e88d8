"""Files as each format version wrote them. Never change one: add the next version beside it."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from splitserve.cli.arguments.flags import engine_config
from splitserve.cli.main import build_parser
from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError
from splitserve.planning.costs.loading import load_costs
from splitserve.planning.profiler.step_logs import fit_to_logs, read_logs
from splitserve.protocol.step_shape import decode_shape
from tests.fuzz.targets.models import toy_model
from tests.planning.costs.parts import profile_of

STORED = Path(__file__).with_name("stored")


def step_s(costs):
    [step] = costs.stages(Layout(), 2)
    return step(decode_shape(1, 10))


def test_a_profile():
    costs = load_costs(str(STORED / "profile-1.json"), EngineConfig("toy"), toy_model())
    assert (costs.hardware.name, costs.sharing.cores) == ("a CPU", 8)
    assert step_s(costs) == pytest.approx(0.01, rel=0.05)


def test_a_profile_serves_only_the_kv_cache_dtype_that_it_timed():
    exact, config = toy_model(), EngineConfig("toy")
    int8 = replace(exact, spec=exact.spec.with_kv_quantization("int8"))
    assert step_s(load_costs(str(STORED / "profile-2.json"), config, int8)) > 0
    for version, model, wording in ((1, int8, "auto, not int8"), (2, exact, "int8, not auto")):
        with pytest.raises(ConfigError, match=f"is for --kv-cache-dtype {wording}"):
            load_costs(str(STORED / f"profile-{version}.json"), config, model)


def test_a_step_log():
    profile = fit_to_logs(read_logs(STORED), profile_of(toy_model()))
    assert step_s(profile.costs(toy_model())) == pytest.approx(0.011, rel=0.05)


def test_a_config_file_and_one_from_a_later_version(tmp_path, capsys):
    def read(path):
        return build_parser().parse_args(["serve", "--config", str(path)])

    arguments = read(STORED / "config-1.yaml")
    wanted = EngineConfig("org/name", max_model_len=512, enable_prefix_caching=False)
    assert (engine_config(arguments), arguments.allowed_origins) == (wanted, ("http://a.example",))
    (later := tmp_path / "later.yaml").write_text("a-new-flag: 1\nformat-version: 99\n")
    with pytest.raises(SystemExit):
        read(later)
    assert "upgrade splitserve" in capsys.readouterr().err

"""Few benchmarks run in CI, so this is what notices a stale import in the others."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for pattern in ("benchmarks/*.py", "benchmarks/*/__main__.py")
    for path in ROOT.glob(pattern)
    if "\ndef main(" in path.read_text()
)


@pytest.mark.parametrize("module", MODULES)
def test_a_benchmark_imports_and_prints_its_help(module, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [module, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        importlib.import_module(module).main()
    assert "usage:" in capsys.readouterr().out


def test_the_makefile_and_the_manual_name_only_benchmarks_that_exist():
    text = "".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("docs/*.md")))
    named = set(re.findall(r"-m (benchmarks\.[a-z_]+)", text))
    assert named <= {module.removesuffix(".__main__") for module in MODULES}

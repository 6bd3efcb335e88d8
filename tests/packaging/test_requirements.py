"""Which torch an install ends up with. Stand-in wheels take the place of torch's own."""

import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.packaging.installs import ROOT, run
from tests.runtime.resources.test_gpus import DRIVER

pytestmark = pytest.mark.heavy

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
[TORCH] = [each for each in PROJECT["dependencies"] if Requirement(each).name == "torch"]


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


@pytest.fixture
def torch_after(venv, tmp_path):
    """Runs a command beside a `.venv` with no torch. pip's only source is a folder of stand-ins."""
    (wheels := tmp_path / "wheels").mkdir()
    env = {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    (tmp_path / ".venv").symlink_to(venv)
    (venv / ".torch").unlink(missing_ok=True)
    for earlier in venv.glob("lib/*/site-packages/torch-*.dist-info"):
        shutil.rmtree(earlier)

    def torch_after(*command, offered, installed=None):
        for version, tag in offered.items():
            files = {
                "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
                "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}-none-any\n",
                "RECORD": "",
            }
            with zipfile.ZipFile(wheels / f"torch-{version}-{tag}-none-any.whl", "w") as wheel:
                for name, text in files.items():
                    wheel.writestr(f"torch-{version}.dist-info/{name}", text)
        if installed:
            run(".venv/bin/pip", "install", f"torch=={installed}", cwd=tmp_path, env=env)
        if command:
            run(*command, cwd=tmp_path, env=env)
        run(".venv/bin/pip", "install", TORCH, cwd=tmp_path, env=env)
        [found] = tmp_path.glob(".venv/lib/*/site-packages/torch-*.dist-info")
        return found.stem.removeprefix("torch-")

    return torch_after


BOTH = {"2.13.0": "py3", "2.16.0": "py3"}
ONLY_NEWER = {"2.13.0": "cp27", "2.16.0": "py3"}  # as on a Python newer than the older torch
MAKE = ("make", "--file", ROOT / "Makefile", ".venv/.torch")


def test_no_requirement_shuts_out_a_newer_release_or_python_but_uvicorns():
    """`server/http/connections.py` uses uvicorn's internals, which any release may change."""
    extras = [each for extra in PROJECT["optional-dependencies"].values() for each in extra]
    wanted = [*PROJECT["dependencies"], *extras, "python" + PROJECT["requires-python"]]
    bounds = [(each.name, b.operator) for each in map(Requirement, wanted) for b in each.specifier]
    assert [bound for bound in bounds if bound[1] != ">="] == [("uvicorn", "<")]


def test_an_install_keeps_a_newer_torch(torch_after):
    assert torch_after(offered=BOTH, installed="2.16.0") == "2.16.0"


@pytest.mark.parametrize(
    ("offered", "installed", "version"),
    [(BOTH, None, "2.13.0"), (BOTH, "2.16.0", "2.16.0"), (ONLY_NEWER, None, "2.16.0")],
)
def test_make_asks_for_the_small_torch_where_there_is_none(
    torch_after, offered, installed, version
):
    assert torch_after(*MAKE, offered=offered, installed=installed) == version


def test_make_leaves_the_choice_to_pip_where_there_is_a_gpu(torch_after, tmp_path):
    (tmp_path / "src").symlink_to(ROOT / "src")
    build = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    with_gpu = ("env", "--unset=CUDA_VISIBLE_DEVICES", f"LD_LIBRARY_PATH={tmp_path}", *MAKE)
    assert torch_after(*with_gpu, offered=BOTH) == "2.16.0"

"""What `make dist` builds and the git URL, each installed and serving. It compiles once."""

import json
import os
import platform
import re
import shutil
import sys
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from testkit.checkpoints import random_prompt
from testkit.oracle import oracle
from testkit.server import wait_until
from tests.packaging.installs import (
    NO_COMPILER,
    TIMEOUT_S,
    Environment,
    attempt,
    copy_checkout,
    run,
    source_files,
)

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(2 * TIMEOUT_S)]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several kernels")

STRAYS = ("cluster-token", "models/weights.bin", "src/splitserve/old.so", "tests/__pycache__/a.pyc")
PROMPT, LENGTH = random_prompt(40, 0), 8
FIX = "apt install g++ cmake python3-dev"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """Built in an untidy checkout, by someone whose flags ask for this very CPU."""
    folder = tmp_path_factory.mktemp("dist")
    checkout, objects = copy_checkout(folder / "checkout"), folder / "objects"
    for name in STRAYS:
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).touch()
    env = {"CXXFLAGS": "-march=native", "SKBUILD_BUILD_DIR": str(objects)}
    run("make", "dist", f"PYTHON={sys.executable}", cwd=checkout, env=env)
    [wheel], [sdist] = checkout.glob("dist/*.whl"), checkout.glob("dist/*.tar.gz")
    return SimpleNamespace(wheel=wheel, sdist=sdist, objects=objects)


@pytest.fixture(scope="module")
def from_wheel(dist, dependencies, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"), dependencies)
    environment.install(dist.wheel, NO_COMPILER)
    return environment


def assert_serves(environment, model, backend):
    """A right answer across a hand-off, and the dashboard. Returns the log."""
    with environment.serve(model, "--mode=split", "--dtype=float32") as server:
        body = {"prompt": PROMPT, "max_tokens": LENGTH, "temperature": 0, "ignore_eos": True}
        reply = server.http.post("/v1/completions", json=body | {"return_token_ids": True})
        assert reply.json()["choices"][0]["token_ids"] == oracle(model).greedy(PROMPT, LENGTH)
        wait_until(lambda: server.status()["handoffs"]["completed"], "the hand-off")
        status = server.status()
        assert (status["handoffs"]["transport"], status["handoffs"]["failed"]) == ("shm", 0)
        assert {each["backend"].split("-")[0] for each in status["instances"]} == {backend}
        assert "<html" in server.http.get("/").raise_for_status().text
    return server.log


def refusal_of_native(environment, model):
    command = (environment.bin / "splitserve", "generate", model, "Hello", "--backend=native")
    result = attempt(*command, cwd="/")
    assert result.returncode != 0
    assert "Traceback" not in result.stdout
    return result.stdout.splitlines()[-1]


def test_the_wheel_holds_both_packages_and_nothing_else(dist):
    names = {re.sub(r"\.cpython-.*", "", name) for name in zipfile.ZipFile(dist.wheel).namelist()}
    metadata = {name.partition("/")[2] for name in names if ".dist-info/" in name}
    packages = {name for name in names if ".dist-info/" not in name}
    sources = {name.removeprefix("src/") for name in source_files() if name.startswith("src/")}
    extensions = {"splitserve/backends/cpu/_native", "splitserve/transport/_stream_copy"}
    assert packages == sources | extensions
    assert {"splitserve/py.typed", "distserve/py.typed"} < packages
    assert "licenses/LICENSE" in metadata


def test_the_sdist_holds_the_sources_and_nothing_that_lay_about(dist):
    with tarfile.open(dist.sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == source_files() - {".gitignore", ".ci/run"} | {"PKG-INFO"}


def test_the_wheel_serves_with_the_native_kernels(from_wheel, tiny_llama):
    assert "reference back end" not in assert_serves(from_wheel, tiny_llama, "native")


@on_x86
def test_code_past_the_first_x86_64_is_only_where_the_cpu_has_been_asked(dist):
    """The linker keeps one copy of an inline function, so the kernels may share none."""
    objects = list(dist.objects.glob("CMakeFiles/*.dir/**/*.cpp.o"))
    kernels = [path for path in objects if "/kernels_" in str(path)]
    avx = [path for path in kernels if "/kernels_avx" in str(path)]
    assert 3 <= len(avx) < len(kernels)
    for path in kernels:
        shared = run("nm", "--demangle", "--extern-only", "--defined-only", path, cwd="/")
        assert re.fullmatch(r"\S+ . splitserve::\w+_kernels\n", shared)
        assert "_GLOBAL__sub_I" not in run("nm", path, cwd="/")  # it would run at import

    newer = re.compile(r":\t(v[a-z]|popcnt|lzcnt|s[ah][lr]x|rorx|mulx|andn |bzhi|bls[ir]|movbe)")
    users = set()
    for path in set(objects) - set(avx):
        listing = run("objdump", "-d", "--demangle", "--no-show-raw-insn", path, cwd="/")
        users |= {re.search("<(.*)>:", f)[1] for f in listing.split("\n\n") if newer.search(f)}
    assert users == {"(anonymous namespace)::stream(char*, char const*, unsigned long)"}


_ON_ANOTHER_CPU = """
import json, sys, time
from splitserve import LLM, SamplingParams

model, sys.executable, prompt, length = json.loads(sys.argv[1])
greedy = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
sampled = SamplingParams(top_p=0.9, seed=1, max_tokens=length, ignore_eos=True)
with LLM(model, mode="split", dtype="float32", kv_cache_tokens=2048, worker_timeout=120) as llm:
    results = llm.generate([prompt, prompt[::-1]], [greedy, sampled])
    while (status := llm.status()).handoffs.completed + status.handoffs.failed < 2:
        time.sleep(0.1)
print(json.dumps([
    results[0].outputs[0].token_ids, status.handoffs.failed, [i.backend for i in status.instances]
]))
"""
# Where the machine names OpenBLAS's kernels, numpy uses AVX without asking the CPU.
_OLDEST_CPU = "SandyBridge" if os.environ.get("OPENBLAS_CORETYPE") else "Nehalem"


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs Debian's qemu-user")
@pytest.mark.parametrize(("cpu", "isa"), [(_OLDEST_CPU, "portable"), ("Haswell", "avx2")])
def test_the_wheel_runs_on_an_older_cpu(cpu, isa, from_wheel, tiny_llama, tmp_path):
    """The ranks run in an emulator, which kills one that uses an instruction that it lacks."""
    python, emulated = from_wheel.bin / "python", tmp_path / "python"
    emulated.write_text(f'#!/bin/sh\nexec qemu-x86_64 -cpu {cpu},check=off {python} "$@"\n')
    emulated.chmod(0o755)
    job = json.dumps([str(tiny_llama), str(emulated), PROMPT, LENGTH])
    output = run(python, "-c", _ON_ANOTHER_CPU, job, cwd="/")
    expected = [oracle(tiny_llama).greedy(PROMPT, LENGTH), 0, [f"native-{isa}"] * 2]
    assert json.loads(output.splitlines()[-1]) == expected


def test_the_sdist_serves_with_no_compiler_make_or_cmake(dist, environment, tiny_llama, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    (bare / "uname").symlink_to(shutil.which("uname"))
    output = environment.install(dist.sdist, {"PATH": str(bare), "CXX": ""})
    assert "Falling back to the reference back end" in output
    assert not list(environment.packages.glob("splitserve/**/*.so"))

    log = assert_serves(environment, tiny_llama, "reference")
    [warning] = [line for line in log.splitlines() if "using the reference back end" in line]
    for said in (warning, refusal_of_native(environment, tiny_llama)):
        assert "found no working C++ compiler" in said
        assert FIX in said


def test_the_git_url_serves_with_a_compiler_from_before_cxx20(checkout, environment, tiny_llama):
    old = checkout.parent / "old-g++"
    old.write_text('#!/bin/sh\nexec c++ "$@" -std=c++17\n')
    old.chmod(0o755)
    environment.install(f"git+{checkout.as_uri()}", {"CXX": str(old)})
    shutil.rmtree(checkout)
    log = assert_serves(environment, tiny_llama, "reference")
    assert re.search(r"using the reference back end.*old-g\+\+, version .* lacks parts of", log)


def test_kernels_that_do_not_load_are_told_from_missing_ones(dist, environment, tiny_llama):
    environment.install(dist.wheel)
    [extension] = environment.packages.glob("splitserve/backends/cpu/_native.*.so")
    extension.write_bytes(b"")
    assert re.search("kernels don't load .*too short", refusal_of_native(environment, tiny_llama))


def test_a_compile_error_fails_the_install(checkout, environment):
    for source in checkout.glob("csrc/**/*.cpp"):
        source.write_text("#error a mistake of ours\n")
    result = attempt(*environment.pip, "install", checkout, cwd="/")
    assert result.returncode != 0
    assert "a mistake of ours" in result.stdout


def test_make_dist_builds_no_wheel_without_the_kernels(checkout):
    result = attempt("make", "dist", f"PYTHON={sys.executable}", cwd=checkout, env=NO_COMPILER)
    assert result.returncode != 0
    assert "The native kernels can't be built" in result.stdout
    assert not list(checkout.glob("dist/*.whl"))

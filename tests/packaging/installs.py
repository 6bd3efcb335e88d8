"""A copy of the checkout, and virtual environments outside it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from testkit.server import Program, Server

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 1200
NO_COMPILER = {"CXX": "/no/such/compiler"}
# An outer make's flags and a developer's paths must not reach what a newcomer would run.
NEWCOMER = dict.fromkeys(("MAKEFLAGS", "MAKELEVEL", "PYTHONPATH", "SPLITSERVE_REQUIRE_NATIVE"), "")


def attempt(*command, cwd, env=None):
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | NEWCOMER | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_S,
    )


def run(*command, cwd, env=None):
    result = attempt(*command, cwd=cwd, env=env)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


def source_files():
    """What a commit of the working tree would hold."""
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return {name for name in names.splitlines() if (ROOT / name).is_file()}


def copy_checkout(folder):
    """As a git repository, with the changes that are not yet committed."""
    for name in source_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    author = ("-c", "user.name=tests", "-c", "user.email=", "-c", "commit.gpgsign=false")
    run("git", *author, "commit", "--quiet", "--message=Copy", cwd=folder)
    return folder


def declared_dependencies():
    """The installed distributions that a plain install of ours would bring."""
    found, seen, wanted = {}, set(), [("splitserve", "")]
    while wanted:
        if (each := wanted.pop()) in seen:
            continue
        seen.add(each)
        installed = distribution(each[0])
        found[installed.name] = installed
        for needed in map(Requirement, installed.requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": each[1]}):
                wanted += [(needed.name, extra) for extra in ("", *needed.extras)]
    del found["splitserve"]
    return found.values()


def link_dependencies(folder):
    """Saves installing torch for each environment. Whatever we don't declare stays missing."""
    for installed in declared_dependencies():
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(installed.locate_file(name))
    return folder


class Environment:
    def __init__(self, folder, dependencies):
        self.folder, self.bin = folder, folder / "bin"
        run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
        self.pip = (sys.executable, "-m", "pip", "--python", self.bin / "python")
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (self.packages / "dependencies.pth").write_text(f"{dependencies}\n")

    def install(self, what, env=None):
        return run(
            *self.pip, "install", "--verbose", "--no-compile", what, cwd=self.folder, env=env
        )

    def serve(self, model, *flags):
        return _InstalledServer(self.bin / "splitserve", "serve", model, "--port", "0", *flags)


class _InstalledServer(Server):
    api_key = None

    def __init__(self, *command):
        Program.__init__(self, "env", "--chdir=/", *command, env=NEWCOMER)

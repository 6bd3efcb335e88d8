"""Fake /proc and cgroup trees, and real memory cgroups that a test creates."""

import contextlib
import os
import secrets
from pathlib import Path

import pytest

from testkit.server import wait_until


def fake_machine(monkeypatch, root, cgroup="0::/", files=None, *, gib=64, free_gib=None):
    """`files` are named from the folder where cgroups are mounted."""
    total, free = (int(each * 2**20) for each in (gib, free_gib or gib))
    texts = {
        "proc/meminfo": f"MemTotal: {total} kB\nMemFree: 1 kB\nMemAvailable: {free} kB",
        "proc/self/cgroup": cgroup,
        **{f"sys/fs/cgroup/{name}": text for name, text in (files or {}).items()},
    }
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr("splitserve.runtime.resources.cgroups.ROOT", root)


class MemoryCgroup:
    """A new child of this process's cgroup. Skips the test if that would change an existing one."""

    def __init__(self, limit_bytes):
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        paths = {controllers: path for _, controllers, path in lines}
        self._is_v1 = "memory" in paths
        parent = f"memory{paths['memory']}" if self._is_v1 else paths.get("", "")
        self.folder = Path(f"/sys/fs/cgroup/{parent}/splitserve-test-{secrets.token_hex(4)}")
        limit = self.folder / ("memory.limit_in_bytes" if self._is_v1 else "memory.max")
        try:
            self.folder.mkdir()
            with open(os.open(limit, os.O_WRONLY), "w") as file:
                file.write(str(limit_bytes))
        except OSError as error:
            with contextlib.suppress(OSError):
                self.folder.rmdir()
            pytest.skip(f"can't make a cgroup with a memory limit: {error}")

    def command(self, *words):
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', self.folder / "cgroup.procs", *words]

    def held_bytes(self):
        """What the kernel can't drop to make room."""
        stat = self._numbers("memory.stat")
        return stat["rss" if self._is_v1 else "anon"] + stat["shmem"]

    def kills(self):
        return self._numbers("memory.oom_control" if self._is_v1 else "memory.events")["oom_kill"]

    def _numbers(self, name):
        lines = (self.folder / name).read_text().splitlines()
        return {key: int(value) for key, value in map(str.split, lines)}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        wait_until(lambda: not (self.folder / "cgroup.procs").read_text(), "the cgroup to empty")
        self.folder.rmdir()

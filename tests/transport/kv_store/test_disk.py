"""The disk store keeps to its size and to its own files, and damage costs only time."""

import os
import random
import shutil
import stat
import sys
import zlib

import pytest

from splitserve.errors import ConfigError
from splitserve.transport.kv_store import disk_index
from splitserve.transport.kv_store.disk import DiskStore
from splitserve.transport.kv_store.disk_index import room_for
from splitserve.transport.kv_store.folder import check_folder, open_folder
from testkit.server import Program
from tests.transport.kv_store.objects import SIZE, name_of, objects, readable

_WRITER = """
import itertools, sys
from splitserve.transport.kv_store.disk import DiskStore
from tests.transport.kv_store.objects import objects
store = DiskStore(sys.argv[1], int(sys.argv[2]))
for turn in itertools.count():
    store.put(objects(range(turn % 97, turn % 97 + 5)))
    if turn == 200:
        print("busy", flush=True)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "kv"


def store_of(folder, count):
    return DiskStore(str(folder), count * room_for(SIZE))


def file_of(folder, number):
    return folder / "splitserve-kv-v1" / f"{name_of(number).hex()}-{SIZE}.kv"


def test_the_format_is_the_manuals_and_only_its_user_can_read_it(folder):
    mask = os.umask(0)
    try:
        store_of(folder, 9).put([one := objects([1])[0]])
    finally:
        os.umask(mask)
    checksum = zlib.crc32(one.name + one.data.tobytes()).to_bytes(4, "little")
    assert file_of(folder, 1).read_bytes() == one.data.tobytes() + one.name + checksum
    modes = sorted(stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*")))
    assert modes == [0o600, 0o600, 0o700, 0o700]


def test_a_folder_that_others_can_write_or_that_is_a_file_is_refused(folder):
    check_folder(str(folder))
    for path in (folder, folder / "splitserve-kv-v1"):
        path.chmod(0o770)
        with pytest.raises(ConfigError, match=f"other users can write it; .* go-w {path}`"):
            check_folder(str(folder))
        with pytest.raises(PermissionError):
            readable(store_of(folder, 9), [1])
        path.chmod(0o755)
    (folder / "file").touch()
    with pytest.raises(ConfigError, match="Not a directory; name a folder"):
        check_folder(str(folder / "file"))


def test_eviction_is_exactly_least_recently_used_over_restarts(folder):
    rng, recent = random.Random(0), []
    for _ in range(300):
        store, numbers = store_of(folder, 12), rng.sample(range(40), 3)
        found = store.contains([name_of(n) for n in numbers], SIZE)
        assert found == [n in recent for n in numbers]
        hits = [n for n in numbers if n in recent]
        misses = [n for n in numbers if n not in recent]
        store.put(objects(misses))
        recent = list(dict.fromkeys([*misses, *hits, *recent]))[:12]
    assert store.used_bytes() == 12 * room_for(SIZE)
    store_of(folder, 5).put([])
    assert readable(store, recent) == recent[:5]


def test_a_start_scans_nothing_and_eviction_seldom_does(folder, monkeypatch):
    store_of(folder, 50).put(objects(range(50)))
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    store_of(folder, 50).put([])
    assert not scans
    for number in range(50, 150):
        store_of(folder, 50).put(objects([number]))
    assert len(scans) == 2


def test_only_our_files_are_counted_or_deleted(folder):
    (store := store_of(folder, 2)).put(objects([0]))
    ours = file_of(folder, 0).parent
    others = [folder / "notes", folder / file_of(folder, 5).name, ours / "a.kv"]
    for path in others:
        path.write_bytes(bytes(10 * SIZE))
    file_of(folder, 99).symlink_to(others[0])
    for number in range(1, 9):
        store.put(objects([number]))
    assert readable(store, range(9)) == [7, 8]
    assert all(path.exists() for path in (*others, file_of(folder, 99)))


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        _flip,
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),  # as a power cut leaves it
        lambda path: path.write_bytes(path.read_bytes() + b"more"),
        lambda path: path.unlink(),
        lambda path: shutil.rmtree(path.parents[1], ignore_errors=True),
    ],
)
def test_damage_to_every_file_gives_no_wrong_byte_and_mends(folder, damage):
    (store := store_of(folder, 6)).put(objects(range(6)))
    store.put(objects([6]))
    for path in list(file_of(folder, 0).parent.iterdir()):
        damage(path)
    readable(store, range(7))
    assert not any(store.contains([name_of(n) for n in range(7)], SIZE))
    for number in range(30):
        store.put(objects([number]))
        assert readable(store, [number]) == [number]
        assert len(list(folder.rglob("*.kv"))) <= 6
    assert readable(store, range(30)) == list(range(24, 30))


def test_a_whole_file_under_another_name_does_not_pass(folder):
    (store := store_of(folder, 6)).put(objects([1, 2]))
    shutil.copy(file_of(folder, 1), file_of(folder, 2))
    assert readable(store, [1, 2]) == [1]


def test_a_process_that_stops_with_the_lock_holds_up_no_read(folder, monkeypatch):
    monkeypatch.setattr(disk_index, "_LOCK_TIMEOUT_S", 0.01)
    (store := store_of(folder, 6)).put(objects([1]))
    with open_folder(str(folder)) as held, disk_index.locked_index(held):
        assert (store.contains([name_of(1)], SIZE), readable(store, [1])) == ([True], [1])
        with pytest.raises(OSError, match="locked"):
            store.put(objects([2]))


@pytest.mark.heavy
def test_processes_that_are_killed_as_they_write_keep_to_one_size(folder):
    command = (sys.executable, "-c", _WRITER, folder, 20 * room_for(SIZE))
    store = store_of(folder, 20)
    with Program(*command) as one, Program(*command) as other:
        for writer in (one, other):
            writer.wait_for_log("busy")
        for _ in range(20):
            readable(store, range(0, 100, 5))
            with open_folder(str(folder)) as held, disk_index.locked_index(held) as index:
                assert len(list(folder.rglob("*.kv"))) <= index.used_bytes / room_for(SIZE) <= 20
        for writer in (one, other):
            assert writer.process.poll() is None, writer.log
            writer.process.kill()
    for number in range(200, 260):
        store.put(objects([number]))
    assert len(list(folder.rglob("*.kv"))) == len(readable(store, range(240, 260))) == 20

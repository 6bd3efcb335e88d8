"""The version of a checkpoint's weights, and reading them with proof that they did not change.

A *version* is a hash of the model's digest and of each weight file's SHA-256, so it covers every
byte and is equal for any copy. A *stamp* is what `stat` says of those files on one machine. It
costs nothing, and changes when a file is written or replaced.
"""

import contextlib
import fcntl
import hashlib
import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from splitserve.errors import ModelError
from splitserve.models.loader.files import opened
from splitserve.models.loader.gguf.names import parts_of
from splitserve.models.loader.selection import weight_files
from splitserve.models.loader.threads import in_background
from splitserve.models.spec import ModelSource

T = TypeVar("T")

_VERSION_CHARS = 32
_VERSION = re.compile(b"[0-9a-f]{%d}" % _VERSION_CHARS)
_HUB_BLOB = re.compile(r"(?:\.\./){2,}blobs/([0-9a-f]{64})")
_CLOCK_TICK_S = 0.02  # two writes this close together may leave a file the same times
_READ_BYTES = 8 << 20  # large, since the thread waits for the GIL after each read
_MAX_HASH_THREADS = 16
_MIN_CACHED_BYTES = 64 << 20
_SLOWEST_HASH_BYTES_PER_S = 50 << 20
_LOCK_POLL_S = 0.02


def stamp_of(files: Sequence[Path]) -> str:
    stats = []
    for path in files:
        with opened(path) as file:
            stats.append(os.fstat(file.fileno()))
    age_s = time.time() - max(stat.st_ctime for stat in stats)
    time.sleep(min(max(_CLOCK_TICK_S - age_s, 0), _CLOCK_TICK_S))
    described = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    return _hash(repr(described))


def weights_version(source: ModelSource) -> str:
    return read_unchanged(source, None, lambda: None)[1]


def read_unchanged(
    source: ModelSource, expected: str | None, read: Callable[[], T]
) -> tuple[T, str]:
    """Call `read` while the files are hashed. Returns its result, and the version that it read.

    Raises `ModelError` unless that is `expected`, or with None, what `find_model` found.
    """
    if source.dummy_weights:
        return read(), _hash(source.digest)
    files, stamp = _files_and_stamp(source)
    if stamp != source.stamp and expected is None:
        raise _changed(source, files, "while it was loading")
    hashing = in_background(partial(_version, source, files, stamp), "hash")

    def checked_version() -> str:
        if expected not in (None, version := hashing.result()):
            how = f"since it was loaded (version {version}, not {expected})"
            raise _changed(source, files, how)
        return version

    try:
        if stamp != source.stamp:  # perhaps only its times have changed
            checked_version()
        return read(), checked_version()
    finally:
        # This also explains whatever else a half-written file has caused.
        _require_stamp(source, stamp)


def _files_and_stamp(source: ModelSource) -> tuple[list[Path], str]:
    try:
        folder, first = Path(source.folder), source.gguf_file
        files = parts_of(folder / first) if first else weight_files(folder, source.spec).paths
        return files, stamp_of(files)
    except ModelError as error:
        raise _changed(source, [], f"and can't be read ({str(error).partition(';')[0]})") from None


def _require_stamp(source: ModelSource, stamp: str) -> None:
    files, now = _files_and_stamp(source)
    if now != stamp:
        raise _changed(source, files, "while it was loading")


def _changed(source: ModelSource, files: Sequence[Path], how: str) -> ModelError:
    where = files[0] if len(files) == 1 else source.folder
    return ModelError(
        f"{where}: the checkpoint changed {how}; put the original files back, or start "
        "again to serve the new ones"
    )


def _version(source: ModelSource, files: Sequence[Path], stamp: str) -> str:
    # A rank's compute thread may be pinned, and packs on its own cores meanwhile.
    os.sched_setaffinity(0, cores := os.sched_getaffinity(os.getpid()))
    known = {path: _hub_hash(path) for path in files}
    unknown = [path for path in files if known[path] is None]
    size_bytes = sum(path.stat().st_size for path in unknown)
    with _cache_entry(_hash(source.digest, stamp), size_bytes) as entry:
        if entry and _VERSION.fullmatch(cached := entry.read()):
            return cached.decode()
        slots = threading.Semaphore(min(len(cores), _MAX_HASH_THREADS))
        hashing = {path: in_background(partial(_sha256, path, slots), "hash") for path in unknown}
        version = _hash(source.digest, *(known[path] or hashing[path].result() for path in files))
        _require_stamp(source, stamp)
        if entry:
            with contextlib.suppress(OSError):
                os.pwrite(entry.fileno(), version.encode(), 0)
        return version


def _hub_hash(path: Path) -> str | None:
    """The hub's cache names a large file by its SHA-256, and links to it once it is complete."""
    blob = _HUB_BLOB.fullmatch(os.readlink(path)) if path.is_symlink() else None
    # One that is newer than its link has been written since, and its name says nothing.
    return blob[1] if blob and path.stat().st_ctime_ns <= path.lstat().st_ctime_ns else None


def _sha256(path: Path, slots: threading.Semaphore) -> str:
    digest = hashlib.sha256()
    # A mapping, since `malloc` would keep a buffer of this size for good.
    with slots, opened(path) as file, mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE) as buffer:
        while count := os.preadv(file.fileno(), [buffer], file.tell()):
            with memoryview(buffer)[:count] as part:
                digest.update(part)
            file.seek(count, os.SEEK_CUR)
    return digest.hexdigest()


@contextlib.contextmanager
def _cache_entry(key: str, size_bytes: int) -> Iterator[BinaryIO | None]:
    """A file for the version, locked so that one process hashes and the rest read its result.

    None for a small checkpoint, or where the cache can't be written.
    """
    with contextlib.ExitStack() as stack:
        entry = None
        if size_bytes >= _MIN_CACHED_BYTES:
            home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
            path = Path(home, "splitserve", "versions", key)
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
                entry = stack.enter_context(path.open("r+b"))
                _lock(entry, size_bytes / _SLOWEST_HASH_BYTES_PER_S)
        yield entry


def _lock(entry: BinaryIO, timeout_s: float) -> None:
    """Gives up on the lock after `timeout_s`, since its holder may be frozen."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_LOCK_POLL_S)


def _hash(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:_VERSION_CHARS]

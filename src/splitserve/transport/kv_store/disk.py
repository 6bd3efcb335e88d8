"""A store in a local folder: a file for each object. `docs/kv-store.md` has the format.

    room is reserved, and the file made -> written -> found by its size -> used -> evicted

Lookups and reads take no lock. Nothing is synced, since the checksum finds what a crash has torn.
"""

import contextlib
import errno
import os
import time
from collections.abc import Sequence

from splitserve.transport.kv_store import disk_index
from splitserve.transport.kv_store.base import TRAILER_BYTES, StoredObject
from splitserve.transport.kv_store.disk_index import file_name, locked_index, room_for
from splitserve.transport.kv_store.folder import closing_fd, free_bytes, open_file, open_folder

_DEFAULT_SHARE = 1 / 2  # of the space that is free or ours
_KEPT_FREE_SHARE = 1 / 64  # likewise, whatever the limit
_OPEN_FILES = 32  # for each call


def limit_bytes(asked_bytes: int | None, available_bytes: int) -> int:
    if asked_bytes is None:
        return int(_DEFAULT_SHARE * available_bytes)
    return min(asked_bytes, int((1 - _KEPT_FREE_SHARE) * available_bytes))


class DiskStore:
    """Implements `Store`."""

    def __init__(self, path: str, size_bytes: int | None) -> None:
        self._path, self._size_bytes = path, size_bytes

    def contains(self, names: Sequence[bytes], size_bytes: int) -> list[bool]:
        found, now = [], time.time_ns()
        with open_folder(self._path) as folder:
            for age, name in enumerate(names):
                file = file_name(name, size_bytes)
                try:
                    is_whole = os.lstat(file, dir_fd=folder).st_size == size_bytes + TRAILER_BYTES
                    if is_whole:
                        os.utime(file, ns=(now, now - age), dir_fd=folder, follow_symlinks=False)
                except FileNotFoundError:
                    is_whole = False
                found.append(is_whole)
        return found

    def get(self, objects: Sequence[StoredObject]) -> list[bool]:
        with open_folder(self._path) as folder:
            return [_read(folder, each) for each in objects]

    def put(self, objects: Sequence[StoredObject]) -> None:
        """With no objects, it only brings the folder within its limit."""
        now = time.time_ns()
        with open_folder(self._path) as folder:
            for start in range(0, len(objects) or 1, _OPEN_FILES):
                batch = objects[start : start + _OPEN_FILES]
                with contextlib.ExitStack() as stack:
                    files = self._create(folder, batch, stack)
                    for age, (file, each) in enumerate(zip(files, batch, strict=False), start):
                        size_bytes = os.writev(file, [each.data.data, each.trailer()])
                        if size_bytes < each.data.nbytes + TRAILER_BYTES:
                            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                        os.utime(file, ns=(now, now - age))

    def used_bytes(self) -> int | None:
        with open_folder(self._path) as folder:
            return disk_index.read_used_bytes(folder)

    def _create(
        self, folder: int, objects: Sequence[StoredObject], stack: contextlib.ExitStack
    ) -> list[int]:
        """An empty file for as many of the first objects as the whole store could hold."""
        with locked_index(folder) as index:
            limit = limit_bytes(self._size_bytes, index.used_bytes + free_bytes(folder))
            names, room_bytes, counted_bytes = [], 0, 0
            for each in objects:
                if room_bytes + (own_bytes := room_for(each.data.nbytes)) > limit:
                    break
                names.append(file_name(each.name, each.data.nbytes))
                room_bytes += own_bytes
                counted_bytes += own_bytes * _delete(folder, names[-1])
            index.used_bytes = max(0, index.used_bytes - counted_bytes)
            index.reserve(room_bytes, limit)
            if objects and not names:
                raise OSError(errno.ENOSPC, "its disk or --kv-store-disk has no room for a block")
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            return [stack.enter_context(closing_fd(open_file(folder, n, flags))) for n in names]


def _read(folder: int, target: StoredObject) -> bool:
    name, trailer = file_name(target.name, target.data.nbytes), bytearray(TRAILER_BYTES)
    try:
        with closing_fd(open_file(folder, name, os.O_RDONLY)) as file:
            size_bytes = os.readv(file, [target.data.data, trailer])
    except FileNotFoundError:
        return False
    except OSError as error:
        if error.errno == errno.EIO:  # a bad sector; a new file will be put elsewhere
            _delete(folder, name)
        raise
    if size_bytes < target.data.nbytes + TRAILER_BYTES:
        return False  # it may still be being written. If not, the next `put` replaces it
    if not (is_intact := trailer == target.trailer()):
        _delete(folder, name)
    return is_intact


def _delete(folder: int, name: str) -> bool:
    try:
        os.unlink(name, dir_fd=folder)
    except FileNotFoundError:
        return False
    return True

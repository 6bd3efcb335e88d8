"""The disk store's folder, which is private because KV reveals prompts."""

import contextlib
import errno
import os
import shlex
import stat
from collections.abc import Iterator

from splitserve.errors import ConfigError
from splitserve.transport.kv_store.base import FORMAT_VERSION

SUBFOLDER = f"splitserve-kv-v{FORMAT_VERSION}"


@contextlib.contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def open_file(folder: int, name: str, flags: int) -> int:
    """It follows no link, and does not wait on a pipe."""
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


@contextlib.contextmanager
def open_folder(path: str) -> Iterator[int]:
    """Our subfolder of `path`. Both are made and checked each time, as either may have gone."""
    if not os.path.lexists(path):
        os.makedirs(path, 0o700, exist_ok=True)
    with closing_fd(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as parent:
        _check_owner(parent, path)
        with contextlib.suppress(FileExistsError):
            os.mkdir(SUBFOLDER, 0o700, dir_fd=parent)
        folder = open_file(parent, SUBFOLDER, os.O_RDONLY | os.O_DIRECTORY)
    with closing_fd(folder):
        if _check_owner(folder, os.path.join(path, SUBFOLDER)) & 0o077:
            os.fchmod(folder, 0o700)
        yield folder


def free_bytes(folder: int) -> int:
    disk = os.fstatvfs(folder)
    return disk.f_bavail * disk.f_frsize


def check_folder(path: str) -> None:
    """A full disk passes, since that costs only time."""
    try:
        with open_folder(path) as folder:
            if not os.access(".", os.W_OK, dir_fd=folder):
                raise PermissionError(errno.EACCES, "it can't be written")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            fix = "" if "; " in str(error.strerror) else "; name a folder that you can write"
            raise ConfigError(f"can't use --kv-store-dir {path}: {error.strerror}{fix}") from None


def _check_owner(folder: int, path: str) -> int:
    """Whoever can write the folder can change answers. Returns its mode."""
    facts, quoted = os.fstat(folder), shlex.quote(path)
    if facts.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "another user owns it; name a new folder")
    if facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        fix = f"name a new folder inside it, or run `chmod go-w {quoted}`"
        raise PermissionError(errno.EPERM, f"other users can write it; {fix}")
    return facts.st_mode

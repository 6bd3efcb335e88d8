"""A cluster token for separate commands on one machine, where the user has set none."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

from splitserve.config.network import TOKEN_VARIABLE, cluster_token
from splitserve.config.text_files import decode_text
from splitserve.errors import ConfigError


def shared_token() -> str:
    if token := cluster_token():
        return token
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(state, "splitserve", "cluster-token")
    try:
        _create(path)
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
            contents = file.read(1024) if is_private and stat.S_ISREG(status.st_mode) else b""
    except OSError as error:
        raise ConfigError(f"can't use {path}: {error.strerror}; set {TOKEN_VARIABLE}") from None
    if not (token := decode_text(contents, str(path)).strip()):
        raise ConfigError(f"{path} is empty or open to others; delete it, or set {TOKEN_VARIABLE}")
    return token


def _create(path: Path) -> None:
    """A link appears whole or not at all, so two commands that start at once agree."""
    if path.exists():
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(secrets.token_hex(32).encode())
        draft.flush()
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)

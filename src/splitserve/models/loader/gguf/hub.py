"""From `REPO:QUANT` to GGUF files in the local cache. A complete copy there needs no network.

Dummy weights need only the files' headers, which are kept beside the cache's snapshots.
"""

import tempfile
from functools import partial
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, utils

from splitserve.errors import ModelError
from splitserve.models.loader import hub
from splitserve.models.loader.gguf.header import MAX_HEADER_BYTES, read_header
from splitserve.models.loader.gguf.names import find_quant, no_such_quant, parts_of
from splitserve.models.loader.gguf.source import find_gguf
from splitserve.models.loader.gguf.store import VOCABULARY

_HEADERS = ".splitserve-headers"
_PIECE_BYTES = 4 << 20


def fetch_gguf(name: str, *, weights: bool, revision: str | None, cache: str | None) -> Path:
    """Returns the first file."""
    repository, _, quant = name.partition(":")
    home = hub.cache_folder(repository, cache)
    headers = home / _HEADERS / quote(revision or "main", safe="")
    if cached := _cached(repository, quant, revision, cache):
        return cached
    if not weights and (cached := _complete_in(headers, quant)):
        return cached
    hub.require_online(name, revision)
    remote = hub.Repository(repository, revision, cache)
    if (first := find_quant(remote.sizes, quant)) is None:
        raise no_such_quant(repository, remote.sizes, quant)
    files = [path.as_posix() for path in parts_of(Path(first))]
    if missing := [file for file in files if file not in remote.sizes]:
        raise ModelError(f"{repository} lacks {missing[0]}; try a --revision")
    for file in files:
        fetch = partial(_fetch_header, repository, file, remote.commit, headers / file)
        remote.watched(fetch, hub.STALL_TIMEOUT_S)
    if not weights:
        return headers / first
    try:  # so that a model that we can't run is refused before its weights are fetched
        find_gguf(name, headers / first, dummy_weights=True)
    except ModelError as error:
        raise ModelError(str(error).replace(str(headers), repository)) from None
    return remote.get_weights(files)[0]


def _cached(repository: str, quant: str, revision: str | None, cache: str | None) -> Path | None:
    hub.cached_folder(repository, "config.json", revision, cache)  # refuses an invalid name
    for snapshot in hub.cache_folder(repository, cache).glob("snapshots/*"):
        if first := _complete_in(snapshot, quant):
            file = first.relative_to(snapshot).as_posix()
            if hub.cached_folder(repository, file, revision, cache) == first.parent:
                return first
    return None


def _complete_in(folder: Path, quant: str) -> Path | None:
    first = find_quant((path.relative_to(folder).as_posix() for path in folder.rglob("*")), quant)
    return folder / first if first and all(map(Path.exists, parts_of(folder / first))) else None


def _fetch_header(repository: str, file: str, commit: str, path: Path) -> None:
    """The client fetches only whole files. A header's length is known once it has been read."""
    url = huggingface_hub.hf_hub_url(repository, file, revision=commit)
    request = huggingface_hub.get_session().stream(
        "GET",
        url,
        headers=utils.build_hf_headers(),  # type: ignore[attr-defined]
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with request as response, tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        huggingface_hub.hf_raise_for_status(response)
        with (unfinished := Path(scratch, "header")).open("wb", buffering=0) as out:
            for piece in response.iter_bytes(_PIECE_BYTES):
                out.write(piece)
                if out.tell() >= MAX_HEADER_BYTES or _has_header(unfinished):
                    break
        unfinished.replace(path)


def _has_header(path: Path) -> bool:
    try:
        read_header(path, VOCABULARY)
    except ModelError:
        return False
    return True

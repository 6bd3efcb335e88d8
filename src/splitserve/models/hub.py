"""From a Hugging Face name to a folder in the local cache.

A complete copy in the cache is used as it is, with no network. Otherwise `config.json` comes
first, so that an unsupported model is refused before its weights are fetched, and the weights
come last, so that their presence marks a finished download.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import constants, errors

from splitserve.models.config import CONFIG, GENERATION_CONFIG, read_config
from splitserve.models.stores import entry_file, shard_names, weight_files
from splitserve.spec.errors import ModelError

T = TypeVar("T")
logger = logging.getLogger(__name__)

ANSWER_TIMEOUT_S = 20.0
STALL_TIMEOUT_S = 180.0  # the client writes in pieces of many megabytes, even on a slow link

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = (
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    *_VOCABULARIES,
)


def fetch(
    name: str, *, weights: bool, revision: str | None = None, cache: str | None = None
) -> Path:
    """`cache` is a folder to use in place of the client's own."""
    try:
        config = huggingface_hub.try_to_load_from_cache(
            name, CONFIG, cache_dir=cache, revision=revision
        )
    except errors.HFValidationError:
        raise ModelError(f"{name!r} is neither a folder nor a valid Hugging Face name") from None
    cached = Path(config).parent if isinstance(config, str) else None
    if cached and weights and not _has_weights(cached):
        cached = None
    if cached and any((cached / file).exists() for file in _VOCABULARIES):
        return cached
    try:
        return _download(name, weights, revision, cache)
    except ModelError:
        if cached is None:
            raise
        return cached  # it lacks only a tokenizer, and the user may name another


def fetch_tokenizer(name: str, cache: str | None = None) -> Path:
    """The repository may hold a model that we can't run, or no model at all."""
    try:
        cached = [
            huggingface_hub.try_to_load_from_cache(name, file, cache_dir=cache)
            for file in _VOCABULARIES
        ]
    except errors.HFValidationError:
        raise ModelError(f"{name!r} is neither a folder nor a valid Hugging Face name") from None
    if found := [path for path in cached if isinstance(path, str)]:
        return Path(found[0]).parent
    if constants.HF_HUB_OFFLINE:
        raise ModelError(f"{name} is neither a folder nor cached, and HF_HUB_OFFLINE is set")
    logger.info("Downloading the tokenizer of %s from %s", name, _host())
    download = partial(
        huggingface_hub.snapshot_download,
        name,
        cache_dir=cache,
        allow_patterns=[CONFIG, *_SMALL_FILES],
    )
    return Path(str(_watched(name, cache, download, ANSWER_TIMEOUT_S * 3)))


def _has_weights(folder: Path) -> bool:
    try:
        return all(path.exists() for path in weight_files(folder))
    except ModelError:
        return False


def _download(name: str, weights: bool, revision: str | None, cache: str | None) -> Path:
    if constants.HF_HUB_OFFLINE:
        wanted = f"{name} at revision {revision}" if revision else name
        raise ModelError(
            f"{wanted} is not a folder, nor complete in the Hugging Face cache, and "
            "HF_HUB_OFFLINE is set; unset it to download the model"
        )
    logger.info("Looking up %s at %s", name, _host())
    look_up = partial(huggingface_hub.model_info, name, revision=revision, timeout=ANSWER_TIMEOUT_S)
    siblings = _watched(name, cache, look_up, ANSWER_TIMEOUT_S).siblings
    files = {file.rfilename for file in siblings or ()}
    if CONFIG not in files:
        raise ModelError(f"{name} has no {CONFIG}; use a repository in transformers' format")

    def get(file: str, revision: str | None, timeout_s: float = STALL_TIMEOUT_S) -> Path:
        download = partial(
            huggingface_hub.hf_hub_download, name, file, revision=revision, cache_dir=cache
        )
        return Path(str(_watched(name, cache, download, timeout_s)))

    folder = get(CONFIG, revision, ANSWER_TIMEOUT_S).parent
    read_config(folder)
    commit = folder.name
    for file in _SMALL_FILES:
        if file in files:
            get(file, commit)
    if weights:
        entry = entry_file(files)
        if entry is None:
            raise ModelError(f"{name} has no model.safetensors or pytorch_model.bin")
        shards = shard_names(get(entry, commit) if entry.endswith(".json") else folder / entry)
        for number, shard in enumerate(shards, 1):
            logger.info("Downloading %s of %s (%d of %d)", shard, name, number, len(shards))
            get(shard, commit)
    return folder


def _watched(name: str, cache: str | None, call: Callable[[], T], timeout_s: float) -> T:
    """Run a hub call, and give up once the model's cache has not changed for `timeout_s`.

    The client's own timeouts yield to environment variables, and its retries and file locks have
    none. Watching the cache also counts another process's download of the same file as progress.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    seen, deadline = _cache_state(name, cache), time.monotonic() + timeout_s
    while not wait([outcome], timeout=0.25).done:
        if (state := _cache_state(name, cache)) != seen:
            seen, deadline = state, time.monotonic() + timeout_s
        elif time.monotonic() > deadline:
            raise ModelError(
                f"{_host()} sent nothing of {name} for {timeout_s:g} s; "
                "check the network and HF_ENDPOINT, or give a folder"
            )
    try:
        return outcome.result()
    except Exception as error:  # the client lets its HTTP library's errors through
        raise ModelError(_explain(name, error)) from error


def _cache_state(name: str, cache: str | None) -> set[tuple[str, int, int]] | None:
    blobs = Path(cache or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")
    try:
        with os.scandir(blobs) as files:
            return {(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files}
    except OSError:
        return None


def _explain(name: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is a gated model; accept its terms on its page at {_host()}, "
            "then set HF_TOKEN or run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no such branch, tag or commit at {_host()}; check --revision"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404) and not isinstance(error, errors.EntryNotFoundError):
        return (
            f"{name} is neither a folder nor a model that {_host()} offers (HTTP {status}); "
            "check the spelling, and set HF_TOKEN if it is private"
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"{name} is not a folder, and fetching it from {_host()} failed ({cause}); "
        "check the network, HF_ENDPOINT and the disk"
    )


def _host() -> str:
    return urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2] or constants.ENDPOINT

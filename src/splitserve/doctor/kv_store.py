"""The KV store's folder and master, used as a rank uses them. Each gets one small object."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator

import numpy as np

from splitserve.config.engine import EngineConfig
from splitserve.doctor.results import CheckResult, cause_of, fail, gib, ok, warn
from splitserve.transport.kv_store.base import NAME_BYTES, Store, StoredObject
from splitserve.transport.kv_store.disk import DiskStore, limit_bytes
from splitserve.transport.kv_store.folder import check_folder, free_bytes, open_folder
from splitserve.transport.kv_store.mooncake import FLAG, MooncakeSettings, MooncakeStore
from splitserve.transport.transfer_engines.requirements import check_library

OTHER_FOLDER = "free some space, or name another --kv-store-dir"
CHECK_MASTER = f"start `mooncake_master`, and check {FLAG}"

_OBJECT_BYTES = 1 << 16
_LENT_BYTES = 1 << 24


def check_disk(path: str, asked_bytes: int | None) -> Iterator[CheckResult]:
    name = "kv store folder"
    check_folder(path)
    used_bytes = DiskStore(path, asked_bytes).used_bytes() or 0
    with open_folder(path) as folder:
        limit = limit_bytes(asked_bytes, used_bytes + free_bytes(folder))
    try:
        # In a store of its own, so that it evicts nothing.
        with tempfile.TemporaryDirectory(dir=path) as apart:
            _write_and_read(DiskStore(apart, None))
    except OSError as error:
        yield fail(name, f"{path}: {cause_of(error)}", OTHER_FOLDER)
        return
    detail = f"{path} is private, works, and holds {gib(used_bytes)} of at most {gib(limit)}"
    if asked_bytes and limit < asked_bytes:
        yield warn(name, f"{detail}, since its disk lacks room for --kv-store-disk", OTHER_FOLDER)
    else:
        yield ok(name, detail)


def check_mooncake(config: EngineConfig, master: str) -> Iterator[CheckResult]:
    name, engine = "kv store master", config.transfer_engine()
    check_library("mooncake", engine, FLAG)
    settings = MooncakeSettings(master, config.node_ip or "127.0.0.1", engine)
    store = MooncakeStore(settings, _LENT_BYTES if config.kv_store_mooncake_ram else 0)
    try:
        # Closing takes back the memory, which the master would otherwise go on offering.
        with contextlib.closing(store):
            _write_and_read(store)
    except OSError as error:
        yield fail(name, cause_of(error), CHECK_MASTER)
    else:
        yield ok(name, f"{master} took an object, and gave it back intact")


def _write_and_read(store: Store) -> None:
    name, data = secrets.token_bytes(NAME_BYTES), np.frombuffer(os.urandom(_OBJECT_BYTES), np.uint8)
    store.put([StoredObject(name, data)])
    if store.get([StoredObject(name, np.empty_like(data))]) != [True]:
        raise OSError("what was written did not come back")

from hashlib import blake2b

import numpy as np

from splitserve.transport.kv_store.base import StoredObject

SIZE = 10_000


def name_of(number):
    return blake2b(b"%d" % number, digest_size=16).digest()


def objects(numbers, size=SIZE):
    return [
        StoredObject(name_of(n), np.random.default_rng(n).integers(256, size=size, dtype=np.uint8))
        for n in numbers
    ]


def readable(store, numbers, size=SIZE):
    """Those that the store gives back. It fails if any of them has other bytes."""
    right = objects(numbers, size)
    got = [StoredObject(each.name, np.zeros(size, np.uint8)) for each in right]
    found = store.get(got)
    for is_found, mine, theirs in zip(found, got, right, strict=True):
        assert not is_found or np.array_equal(mine.data, theirs.data)
    return [n for n, is_found in zip(numbers, found, strict=True) if is_found]

"""Getting a rank's packed weights from another process on the machine, or else packing them."""

from typing import BinaryIO

import msgspec

from splitserve.backends.cpu.weights import pack_weights, packing_format
from splitserve.models.loader.version import read_unchanged
from splitserve.protocol.launch import RankLaunch
from splitserve.transport.net.shared_files import SharedFile, fetch_or_make, name_for
from splitserve.worker.worker import describe


def shared_weights(launch: RankLaunch, expected_version: str | None) -> tuple[str, SharedFile]:
    """Returns their name, and their file, whose label is their version."""
    config, token = launch.instance, launch.network.token
    source = config.model
    # The stamp is that of the files as they were found, so a replacement asks for the originals.
    checkpoint = (source.digest, source.stamp, source.spec)
    key = (packing_format(), checkpoint, config.dtype, config.layout, launch.rank)
    name = name_for(msgspec.msgpack.encode(key), token)
    # Instances that share these cores are waiting for the same weights.
    threads = launch.shared_cores.threads if launch.shared_cores else launch.threads

    def pack() -> tuple[BinaryIO, str]:
        return read_unchanged(
            source, expected_version, lambda: pack_weights(*describe(launch), threads)
        )

    return name, fetch_or_make(name, token, pack)

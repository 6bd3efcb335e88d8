"""A shard's packed weights, in one sealed memfd that any number of ranks can map.

    matrices, in huge pages | manifest | the manifest's offset, in 8 bytes

The manifest has all else that `Recorder` needs, so a rank that maps the file reads no checkpoint.
"""

import contextlib
import fcntl
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import msgspec
import numpy as np

from splitserve import __version__
from splitserve.backends import fusion
from splitserve.backends.base import ModelSetup
from splitserve.backends.cpu import _native
from splitserve.backends.cpu.packing import PackedMatrix, pack
from splitserve.backends.graph import load_order
from splitserve.models.decoder import forward_graph
from splitserve.models.layers.base import WeightSpec
from splitserve.models.ops import Op
from splitserve.models.sharding import Shard
from splitserve.models.spec import ModelSpec
from splitserve.models.weights import WeightArray, WeightLoader, Weights

_OFFSET_BYTES = 8
_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL


class _Manifest(msgspec.Struct, frozen=True):
    model: ModelSpec
    matrices: dict[str, list[PackedMatrix]] = {}
    norms: dict[str, tuple[bytes, bytes]] = {}  # a scale and a bias, in float32


def native_graph(model: ModelSpec, shard: Shard) -> Op:
    """The ops that the kernels run. The weights are packed to suit them."""
    rules = fusion.fuse_attention, fusion.fuse_activation, fusion.fuse_linear_add
    return fusion.fuse(forward_graph(model, shard), *rules)


def packing_format() -> str:
    """Equal where two processes pack alike. Every instruction set does, within one build."""
    built = os.stat(_native.__file__)
    return f"{__version__} {built.st_size} {built.st_mtime_ns}"


def pack_weights(setup: ModelSetup, load_weights: WeightLoader, threads: int) -> BinaryIO:
    with contextlib.ExitStack() as on_failure:
        fd = os.memfd_create("splitserve-weights", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        file = on_failure.enter_context(open(fd, "r+b"))
        packer = _native.Packer(fd, _native.DType[setup.dtype], _native.ThreadPool(threads))
        manifest = _pack_all(packer, load_weights(), setup.shard)
        packer.finish()
        offset_bytes = file.seek(0, os.SEEK_END)
        file.write(msgspec.msgpack.encode(manifest))
        file.write(offset_bytes.to_bytes(_OFFSET_BYTES, "little"))
        file.flush()
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
        on_failure.pop_all()
    return file


def _pack_all(packer: _native.Packer, weights: Weights, shard: Shard) -> _Manifest:
    manifest = _Manifest(weights.spec)
    for op in load_order(native_graph(weights.spec, shard)):
        matrices = [weight for weight in op.weights if weight.kind != "vector"]
        is_gated = isinstance(op, fusion.FusedActivation) and op.gate is not None
        is_stacked = is_gated or isinstance(op, fusion.FusedAttention)
        for stack in [matrices] if is_stacked else [[matrix] for matrix in matrices]:
            if (key := _key(stack[0])) not in manifest.matrices:  # a tied head is packed once
                manifest.matrices[key] = pack(packer, list(map(weights.linear, stack)), is_gated)
        for norm in (weight for weight in op.weights if weight.kind == "vector"):
            manifest.norms[_key(norm)] = _bytes(weights.floats(norm)), _bytes(weights.bias(norm))
    return manifest


def _key(weight: WeightSpec) -> str:
    return f"{weight.layer}.{weight.name}"


def _bytes(vector: WeightArray | None) -> bytes:
    return b"" if vector is None else vector.astype(np.float32).tobytes()


@dataclass(frozen=True)
class MappedMatrix:
    matrix: _native.Matrix
    order: Sequence[int] | None  # as in `PackedMatrix`


class MappedWeights:
    """The mapping lasts as long as the program, and needs `fd` no longer."""

    def __init__(self, program: _native.Program, fd: int) -> None:
        end = os.fstat(fd).st_size - _OFFSET_BYTES
        start = int.from_bytes(os.pread(fd, _OFFSET_BYTES, end), "little")
        self._manifest = msgspec.msgpack.decode(os.pread(fd, end - start, start), type=_Manifest)
        self._view = program.map_weights(fd, start)
        self.model = self._manifest.model

    def matrices(self, first: WeightSpec) -> list[MappedMatrix]:
        """Those of the op that begins with `first`: one if they could be stacked, else each."""
        packed = self._manifest.matrices[_key(first)]
        return [MappedMatrix(self._view.matrix(each.offset_bytes), each.order) for each in packed]

    def norm(self, weight: WeightSpec) -> tuple[list[float], list[float]]:
        """Its scale, and its bias, which is empty if it has none."""
        scale, bias = self._manifest.norms[_key(weight)]
        return np.frombuffer(scale, np.float32).tolist(), np.frombuffer(bias, np.float32).tolist()

"""A shard's packed weights, in one sealed memfd that any number of ranks can map.

    matrices, in huge pages | manifest | the manifest's offset, in 8 bytes

The manifest has an entry for each op that the model builds, in order, with all that `Recorder`
needs of that op's weights.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NoReturn

import msgspec
import numpy as np

from splitserve import __version__
from splitserve.backends.base import ModelBuilder, ModelSetup
from splitserve.backends.cpu import _native
from splitserve.backends.cpu.packing import Packed, are_alike, pack
from splitserve.models.ops import HeadNorms, Linear, Norm, Quantized, Weight

_OFFSET_BYTES = 8
_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL


class _Entry(msgspec.Struct, frozen=True, array_like=True):
    op: str
    matrices: dict[str, Packed]
    vectors: dict[str, bytes]  # of float32


def packing_format() -> str:
    """Equal where two processes pack alike. Every instruction set does, within one build."""
    built = os.stat(_native.__file__)
    return f"{__version__} {built.st_size} {built.st_mtime_ns}"


def pack_weights(setup: ModelSetup, build_model: ModelBuilder, threads: int) -> BinaryIO:
    with contextlib.ExitStack() as on_failure:
        fd = os.memfd_create("splitserve-weights", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        file = on_failure.enter_context(open(fd, "r+b"))
        packer = _native.Packer(fd, _native.DType[setup.dtype], _native.ThreadPool(threads))
        ops = WeightPacker(packer, setup)
        build_model(ops)
        packer.finish()
        offset_bytes = file.seek(0, os.SEEK_END)
        file.write(msgspec.msgpack.encode(ops.entries))
        file.write(offset_bytes.to_bytes(_OFFSET_BYTES, "little"))
        file.flush()
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
        on_failure.pop_all()
    return file


def _cannot_run(*_: object) -> NoReturn:
    raise AssertionError("a model that was built only to pack its weights can't run")


_Op = Callable[..., NoReturn]


class WeightPacker:
    """Implements `Ops` as far as building a model goes."""

    def __init__(self, packer: _native.Packer, setup: ModelSetup) -> None:
        self.entries: list[_Entry] = []
        self._packer = packer
        self._shard = setup.shard

    def embedding(
        self, tokens: Weight, positions: Weight | None, projection: Linear | None = None
    ) -> _Op:
        matrices = {"tokens": self._pack(Linear(tokens))}
        if projection is not None:
            matrices["projection"] = self._pack(projection)
        if positions is not None and self._shard.tp_rank == 0:
            matrices["positions"] = self._pack(Linear(positions))
        return self._add("embedding", matrices)

    def stage_input(self) -> _Op:
        return _cannot_run

    def norm(self, norm: Norm | None) -> _Op:
        if norm is None:
            return self._add("norm", {})
        return self._add("norm", {}, weight=norm.weight, bias=norm.bias)

    def residual_norm(self, norm: Norm) -> _Op:
        return self.norm(norm)

    def projection(self, whole: Linear) -> _Op:
        return self._add("projection", {"whole": self._pack(whole)})

    def attention(
        self,
        layer: int,
        query: Linear,
        key: Linear,
        value: Linear,
        head_norms: HeadNorms | None = None,
        window: int | None = None,
    ) -> _Op:
        if are_alike(query, key) and are_alike(query, value):
            matrices = {"qkv": self._pack(query, key, value)}
        else:
            matrices = {"q": self._pack(query), "k": self._pack(key), "v": self._pack(value)}
        if head_norms is None:
            return self._add("attention", matrices)
        return self._add(
            "attention", matrices, query_norm=head_norms.query, key_norm=head_norms.key
        )

    def activated(self, up: Linear, gate: Linear | None) -> _Op:
        if gate is None:
            return self._add("activated", {"up": self._pack(up)})
        if are_alike(gate, up):
            return self._add("activated", {"up": self._pack(gate, up, gated=True)})
        return self._add("activated", {"gate": self._pack(gate), "up": self._pack(up)})

    def residual(self, projection: Linear) -> _Op:
        return self._add("residual", {"projection": self._pack(projection)})

    def sampled_rows(self) -> _Op:
        return _cannot_run

    def logits(self, head: Weight | Quantized | None) -> _Op:
        return self._add("logits", {} if head is None else {"head": self._pack(Linear(head))})

    def _pack(self, *parts: Linear, gated: bool = False) -> Packed:
        return pack(self._packer, parts, gated=gated)

    def _add(self, op: str, matrices: dict[str, Packed], **vectors: Weight | None) -> _Op:
        given = {
            name: vector.astype(np.float32).tobytes()
            for name, vector in vectors.items()
            if vector is not None
        }
        self.entries.append(_Entry(op, matrices, given))
        return _cannot_run


@dataclass(frozen=True)
class MappedMatrix:
    matrix: _native.Matrix
    order: Sequence[int] | None  # as in `Packed`


@dataclass(frozen=True)
class MappedEntry:
    matrices: Mapping[str, MappedMatrix]
    _vectors: Mapping[str, bytes]

    def vector(self, name: str) -> list[float]:
        """Empty if the op has none."""
        values: list[float] = np.frombuffer(self._vectors.get(name, b""), np.float32).tolist()
        return values


class MappedWeights:
    """The mapping lasts as long as the program, and needs `fd` no longer."""

    def __init__(self, program: _native.Program, fd: int) -> None:
        end = os.fstat(fd).st_size - _OFFSET_BYTES
        start = int.from_bytes(os.pread(fd, _OFFSET_BYTES, end), "little")
        entries = msgspec.msgpack.decode(os.pread(fd, end - start, start), type=list[_Entry])
        self._entries: Iterator[_Entry] = iter(entries)
        self._view = program.map_weights(fd, start)

    def take(self, op: str) -> MappedEntry:
        """The next entry."""
        entry = next(self._entries)
        assert entry.op == op, f"the packed weights have {entry.op} where the model has {op}"
        matrices = {
            name: MappedMatrix(self._view.matrix(packed.offset_bytes), packed.order)
            for name, packed in entry.matrices.items()
        }
        return MappedEntry(matrices, entry.vectors)

"""The terms in which a part describes itself: its weights, how they shard, and its FLOPs."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

# Kernels work on panels of columns, so MLP and vocabulary shards start on multiples of this.
_COLUMN_ALIGNMENT = 32


class WeightSpec(NamedTuple):
    """The part of one module's weight that a rank holds."""

    name: str  # a key of `Family.modules`
    layer: int | None
    # A back end may get a "linear" or a "table" quantised. "dense" is a matrix that it never does.
    kind: Literal["linear", "dense", "table", "conv", "vector"]
    outputs: range  # a table's rows, a convolution's channels, or a vector's values
    inputs: range  # a convolution's taps, the oldest first; a vector has one
    bias: bool = False
    stored: bool = True  # a norm with no stored weight is given ones
    experts: range | None = None  # it stands for this part of each of these experts' matrices
    # `Weights` applies the rest as it reads, so a back end need not know of them.
    offset: float = 0.0  # added to a vector
    multiplier: float | tuple[float, ...] = 1.0  # and then this; a tuple is for each head as stored
    head_order: tuple[int, ...] = ()  # the stored place of each output within its head
    head_stride: int = 0  # a stored head's rows, if another weight has some of them

    @property
    def copies(self) -> int:
        return 1 if self.experts is None else len(self.experts)

    @property
    def size(self) -> int:
        return self.copies * len(self.outputs) * len(self.inputs)

    def in_each_head(self, order: Iterable[int], stride: int) -> "WeightSpec":
        return self._replace(head_order=tuple(order), head_stride=stride)

    @property
    def stored_outputs(self) -> range:
        """The rows that its outputs are among."""
        if not self.head_stride:
            return self.outputs
        size, stride = len(self.head_order), self.head_stride
        return range(self.outputs.start // size * stride, self.outputs.stop // size * stride)

    def expert(self, number: int) -> "WeightSpec":
        """One expert's matrix, which `Weights.linear` can read."""
        return self._replace(experts=range(number, number + 1))


class Flops(NamedTuple):
    """A multiply and an add count as two."""

    token: int  # for each token, apart from:
    kv: int = 0  # for each token, to compute what is cached
    pair: int = 0  # for each token and each position that it attends to


class TPShard(NamedTuple):
    """A rank's place in its tensor parallel group. By default it holds everything."""

    hidden_size: int
    size: int = 1
    rank: int = 0
    layer: int | None = None
    # The ranks of `dp` such groups share the experts.
    dp: int = 1
    dp_rank: int = 0
    expert_parallel: bool = False  # each holds whole experts, instead of columns of them all

    @property
    def expert_ranks(self) -> int:
        return self.dp * self.size

    @property
    def expert_rank(self) -> int:
        return self.dp_rank * self.size + self.rank

    @property
    def within_expert(self) -> "TPShard":
        """The rank's place among those that split one expert."""
        size, rank = (1, 0) if self.expert_parallel else (self.expert_ranks, self.expert_rank)
        return TPShard(self.hidden_size, size, rank, self.layer)

    def split_experts(self, total: int) -> range:
        if not self.expert_parallel:
            return range(total)
        return split_evenly(total, self.expert_ranks, self.expert_rank)

    def at(self, layer: int) -> "TPShard":
        return self._replace(layer=layer)

    def split_heads(self, total: int) -> range:
        return split_evenly(total, self.size, self.rank)

    def split_columns(self, total: int) -> range:
        unit = _COLUMN_ALIGNMENT if total >= self.size * _COLUMN_ALIGNMENT else 1
        # From the far end, so that a rank with an extra head is not also given extra columns.
        units = -(-total // unit)
        mirrored = split_evenly(units, self.size, self.size - 1 - self.rank)
        return range((units - mirrored.stop) * unit, min((units - mirrored.start) * unit, total))

    def replicated(self, name: str, outputs: int, inputs: int) -> WeightSpec:
        return WeightSpec(name, self.layer, "linear", range(outputs), range(inputs))

    def vector(self, name: str, values: range) -> WeightSpec:
        return WeightSpec(name, self.layer, "vector", values, range(1))

    def router(self, name: str, experts: int, bias: bool) -> WeightSpec:
        return self.column_parallel(name, range(experts), bias)._replace(kind="dense")

    def column_parallel(self, name: str, outputs: range, bias: bool) -> WeightSpec:
        """From the hidden state to this rank's part of the outputs."""
        return WeightSpec(name, self.layer, "linear", outputs, range(self.hidden_size), bias)

    def row_parallel(self, name: str, inputs: range, bias: bool) -> WeightSpec:
        """Back to the hidden state. The ranks' results are summed, so only one adds the bias."""
        outputs = range(self.hidden_size)
        return WeightSpec(name, self.layer, "linear", outputs, inputs, bias and self.rank == 0)


def head_columns(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


def by_name(*weights: WeightSpec | None) -> dict[str, WeightSpec]:
    return {weight.name: weight for weight in weights if weight}


def split_evenly(total: int, parts: int, index: int) -> range:
    """Near-equal parts, the larger ones first: the last stage also computes the logits."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))

"""The terms in which a part describes itself: its weights, how they shard, and its FLOPs."""

from typing import Literal, NamedTuple

# Kernels work on panels of columns, so MLP and vocabulary shards start on multiples of this.
_COLUMN_ALIGNMENT = 32


class WeightSpec(NamedTuple):
    """The part of one module's weight that a rank holds."""

    name: str  # a key of `Family.modules`
    layer: int | None
    kind: Literal["linear", "table", "norm"]
    outputs: range  # a table's rows, or a norm's width
    inputs: range  # a norm has one
    bias: bool = False
    stored: bool = True  # a norm with no stored weight is given ones

    @property
    def size(self) -> int:
        return len(self.outputs) * len(self.inputs)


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

    def column_parallel(self, name: str, outputs: range, bias: bool) -> WeightSpec:
        """From the hidden state to this rank's part of the outputs."""
        return WeightSpec(name, self.layer, "linear", outputs, range(self.hidden_size), bias)

    def row_parallel(self, name: str, inputs: range, bias: bool) -> WeightSpec:
        """Back to the hidden state. The ranks' results are summed, so only one adds the bias."""
        outputs = range(self.hidden_size)
        return WeightSpec(name, self.layer, "linear", outputs, inputs, bias and self.rank == 0)


def by_name(*weights: WeightSpec | None) -> dict[str, WeightSpec]:
    return {weight.name: weight for weight in weights if weight}


def split_evenly(total: int, parts: int, index: int) -> range:
    """Near-equal parts, the larger ones first: the last stage also computes the logits."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))

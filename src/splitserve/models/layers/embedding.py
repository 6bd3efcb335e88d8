"""The token embedding and the LM head. TP ranks split both by vocabulary."""

import msgspec

from splitserve.models.layers.base import Flops, TPShard, WeightSpec, by_name
from splitserve.models.ops import AllReduce, Embedding, GatherLogits, Linear, Op, SoftCap


class EmbeddingSpec(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    vocab_size: int
    tied: bool  # the head is the token table
    learned_positions: int | None = None  # rows of a table that is added to the embedding
    width: int | None = None  # if not the hidden size; projections then join the two
    scale: float = 1.0  # of a token's embedding, and not of a tied head
    logit_cap: float | None = None

    def weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        hidden, positions, width = tp.hidden_size, self.learned_positions, self.width
        vocab = tp.split_columns(self.vocab_size)
        head = tp.replicated("head", self.vocab_size, width or hidden)._replace(outputs=vocab)
        learned = tp.replicated("positions", positions or 0, hidden)._replace(kind="table")
        return by_name(
            head._replace(name="tokens", kind="table"),
            learned if positions else None,
            tp.replicated("project_in", hidden, width) if width else None,
            tp.replicated("project_out", width, hidden) if width else None,
            None if self.tied else head,
        )

    def input_weights(self, tp: TPShard) -> list[WeightSpec]:
        """The first stage's matrices. Learned positions are too small to count."""
        w = self.weights(tp)
        return [w[name] for name in ("tokens", "project_in") if name in w]

    def head_weights(self, tp: TPShard) -> list[WeightSpec]:
        """The last stage's matrices, in the order in which they are applied."""
        w = self.weights(tp)
        return [w[name] for name in ("project_out", "tokens" if self.tied else "head") if name in w]

    def flops(self, tp: TPShard) -> Flops:
        """For each row of logits. A projection is too small to count."""
        return Flops(token=2 * self.head_weights(tp)[-1].size)

    def embed(self, tp: TPShard) -> Op:
        w = self.weights(tp)
        positions = w.get("positions") if tp.rank == 0 else None  # so that the sum has them once
        return AllReduce(Embedding(w["tokens"], w.get("project_in"), positions, self.scale))

    def logits(self, x: Op, tp: TPShard) -> Op:
        for weight in self.head_weights(tp):
            x = Linear(x, weight)
        return GatherLogits(SoftCap(x, self.logit_cap) if self.logit_cap else x)

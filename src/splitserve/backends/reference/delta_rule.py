"""The gated delta rule in plain torch, one token at a time. `ops.GatedDeltaRule` has the maths."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.reference.inputs import StepInputs, by_head
from splitserve.models.ops import DeltaRuleParams


@dataclass(frozen=True)
class DeltaRule:
    """A key head's pages hold its matrices, and then its convolution's inputs, the oldest first."""

    params: DeltaRuleParams
    pages: Tensor  # float32 [blocks, key heads, a page's numbers]
    group: int
    conv: tuple[Tensor, Tensor, Tensor]  # the query's, the key's and the value's [channels, taps]
    log_rate: Tensor
    decay_bias: Tensor
    norm: Tensor

    def __call__(
        self, step: StepInputs, qkv: list[Tensor], gate: Tensor, beta: Tensor, decay: Tensor
    ) -> Tensor:
        spec, heads = self.params.cache, self.params.heads
        inputs = torch.cat([by_head(x, x.shape[1] // heads) for x in qkv], dim=2)
        kept = (-self.log_rate.exp() * functional.softplus(decay + self.decay_bias)).exp()
        kept, beta = (by_head(x, spec.value_heads)[..., None] for x in (kept, beta.sigmoid()))
        out = gate.new_empty(len(gate), heads, spec.value_heads, spec.value_dim)
        for chunk, rows in zip(step.chunks, step.rows, strict=True):
            state, earlier = self._read(chunk.block_tables[self.group], is_new=chunk.start == 0)
            history = torch.cat([earlier, inputs[rows]])
            q, k, v = self._convolved(history)
            for token, row in enumerate(range(rows.start, rows.stop)):
                state = state * kept[row, ..., None]
                change = beta[row] * (v[token] - (k[token] @ state).squeeze(2))
                state = state + k[token].mT * change[:, :, None]
                out[row] = (q[token] @ state).squeeze(2)
                if (snapshot := chunk.snapshot) and snapshot.length == chunk.start + token + 1:
                    last = history[token + 1 : token + spec.conv_size]
                    self._write(snapshot.block_tables[self.group], state, last)
            self._write(chunk.block_tables[self.group], state, history[len(q) :])
        normalised = functional.rms_norm(out, [spec.value_dim], self.norm, self.params.eps)
        return normalised.flatten(1) * functional.silu(gate)

    def _convolved(self, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each token and key head: a `[1, 1, key_dim]` query and key, and its values."""
        spec = self.params.cache
        taps = torch.cat([w.view(self.params.heads, -1, spec.conv_size) for w in self.conv], dim=1)
        x = functional.silu((history.unfold(0, spec.conv_size, 1) * taps).sum(3))
        q, k, v = x.tensor_split([spec.key_dim, 2 * spec.key_dim], dim=2)
        q, k = (t * (t.square().sum(2, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
        values = v.reshape(*v.shape[:2], spec.value_heads, spec.value_dim)
        return q[:, :, None, None] * spec.key_dim**-0.5, k[:, :, None, None], values

    def _read(self, table: list[int], *, is_new: bool) -> tuple[Tensor, Tensor]:
        """`[key heads, value heads, key_dim, value_dim]`, and `[inputs, key heads, channels]`."""
        spec, heads = self.params.cache, self.params.heads
        numbers = self.pages[table].transpose(0, 1).flatten(1)
        numbers = torch.zeros_like(numbers) if is_new else numbers
        size, count = spec.value_heads * spec.key_dim * spec.value_dim, spec.conv_size - 1
        state = numbers[:, :size].reshape(heads, spec.value_heads, spec.key_dim, spec.value_dim)
        earlier = numbers[:, size:][:, : count * spec.channels]
        return state, earlier.reshape(heads, count, spec.channels).transpose(0, 1)

    def _write(self, table: list[int], state: Tensor, last: Tensor) -> None:
        numbers = torch.cat([state.flatten(1), last.transpose(0, 1).flatten(1)], dim=1)
        padded = functional.pad(numbers, (0, len(table) * self.pages.shape[2] - numbers.shape[1]))
        self.pages[table] = padded.view(len(padded), len(table), -1).transpose(0, 1)

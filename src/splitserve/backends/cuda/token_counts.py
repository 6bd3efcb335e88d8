"""The counts behind penalties, kept on the device so that a step sends only its new tokens.

They are a cache, by `history_id`. A history that has no slot takes the one that was used longest
ago, and is counted from its start. A row's last token is never stored, since it may be pending.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.cuda.device import Device, upload
from splitserve.backends.cuda.kernels.penalties import HISTORY, apply_penalties
from splitserve.protocol.step import PENDING_TOKEN, SamplingMetadata

_NO_SLOT = -1


class TokenCounts:
    def __init__(self, device: Device, slots: int, vocab_size: int) -> None:
        self._device = device
        self._counts = torch.empty(slots, vocab_size, dtype=torch.int32, device=device.place)
        self._slots: dict[int | None, int] = {}  # by `history_id`
        self._owners: list[int | None] = [None] * slots
        self._counted = np.zeros(slots, np.int32)
        self._used_at = np.zeros(slots, np.int64)
        self._steps = 0

    def penalise(
        self,
        logits: Tensor,
        samples: Sequence[SamplingMetadata],
        pending: Sequence[int],
        sampling_params: Tensor,
        sampled: Tensor,
    ) -> None:
        if rows := [row for row, each in enumerate(samples) if each.history]:
            device, histories = self._device, self._describe(rows, samples, pending)
            on_device = upload(device, histories)
            apply_penalties(
                device, logits, self._counts, on_device, len(rows), sampling_params, sampled
            )

    def _describe(
        self, rows: list[int], samples: Sequence[SamplingMetadata], pending: Sequence[int]
    ) -> NDArray[np.int32]:
        """What the kernels take as `histories`. From here on the new tokens count as stored."""
        samples = [samples[row] for row in rows]
        slots = self._find_slots([each.history_id for each in samples])
        ends = _ints([len(each.history) for each in samples])
        is_first = np.ones(len(rows), np.bool_)  # of its sequence's rows, which are consecutive
        is_first[1:] = slots[1:] != slots[:-1]
        before = self._counted[slots]
        self._counted[slots[is_first]] = ends[is_first] - 1
        settled = self._counted[slots]
        counted = np.where(is_first, before, settled)
        assert ((counted <= settled) & (settled < ends)).all(), "a history has become shorter"

        fresh: list[int] = []
        for each, start in zip(samples, counted.tolist(), strict=True):
            fresh += each.history[start:]
        tokens, stops, row_indices = _ints(fresh), (ends - counted).cumsum(), _ints(rows)
        places = (tokens == PENDING_TOKEN).nonzero()[0]
        tokens[places] = _ints(pending)[row_indices[stops.searchsorted(places, "right")]]

        records = np.empty(len(rows), HISTORY)
        words = records.view(np.int32)
        records["row"], records["slot"] = row_indices, slots
        records["origin"] = len(words) + stops - ends
        records["counted"], records["settled"], records["end"] = counted, settled, ends
        records["prompt_length"] = _ints([each.prompt_length for each in samples])
        return np.concatenate([words, tokens])

    def _find_slots(self, ids: list[int | None]) -> NDArray[np.int32]:
        self._steps += 1
        slots = _ints([self._slots.get(each, _NO_SLOT) for each in ids])
        is_missing = slots == _NO_SLOT
        self._used_at[slots[~is_missing]] = self._steps
        for index in is_missing.nonzero()[0].tolist():
            slots[index] = self._take_slot(ids[index])
        return slots

    def _take_slot(self, history_id: int | None) -> int:
        if history_id in self._slots:  # an earlier row has just taken it
            return self._slots[history_id]
        slot = int(self._used_at.argmin())
        assert self._used_at[slot] < self._steps, "a step has more histories than there are slots"
        self._slots.pop(self._owners[slot], None)
        self._owners[slot], self._counted[slot], self._used_at[slot] = history_id, 0, self._steps
        if history_id is not None:
            self._slots[history_id] = slot
        return slot


def _ints(values: Sequence[int]) -> NDArray[np.int32]:
    return np.fromiter(values, np.int32, len(values))

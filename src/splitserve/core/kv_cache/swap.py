"""The slots of swap space."""


class SwapSlots:
    def __init__(self, size: int) -> None:
        self._size = size
        # Returned slots go before untouched ones, since memory is committed as it is written.
        self._returned: list[int] = []
        self._touched = 0

    @property
    def in_use(self) -> int:
        return self._touched - len(self._returned)

    def allocate(self, count: int) -> list[int]:
        """`count` slots, or none at all."""
        if self.in_use + count > self._size:
            return []
        slots = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        first_untouched = self._touched
        self._touched += count - len(slots)
        return [*slots, *range(first_untouched, self._touched)]

    def release(self, slots: list[int]) -> None:
        self._returned += slots

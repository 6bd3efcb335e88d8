"""A store's tensors, by their names without the family's prefixes."""

from dataclasses import dataclass

import numpy as np

from splitserve.errors import ModelError
from splitserve.models.loader.stores import Store, TensorInfo
from splitserve.models.loader.tensors import Module
from splitserve.models.weights import WeightArray


@dataclass(frozen=True)
class NamedTensors:
    store: Store
    names: dict[str, str]  # to the stored ones
    origin: str

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def info(self, name: str) -> TensorInfo:
        return self.store.tensors[self.names[name]]

    def read(self, name: str, *ranges: range) -> WeightArray:
        """All of each dimension that has no range."""
        ranges += tuple(map(range, self.info(name).shape[len(ranges) :]))
        index = tuple(slice(each.start, each.stop, each.step) for each in ranges)
        part = self.store.read(self.names[name], index)
        return part.astype(np.float32) if part.dtype == np.float64 else part

    def read_own(self, module: Module, name: str, *ranges: range) -> WeightArray:
        """Of a tensor that holds all of a layer's experts, the part that is the module's."""
        if module.fused:
            return self.read(name, module.fused, *ranges).squeeze(0)
        return self.read(name, *ranges)

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"{self.origin}: {reason}")

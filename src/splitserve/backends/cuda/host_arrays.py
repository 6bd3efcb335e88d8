"""Taking numpy's arrays into torch without copying them on the host."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def copy_source(values: NDArray[Any], place: torch.device, *, as_stored: bool = False) -> Tensor:
    """A view from which to copy `values` to `place`.

    If its rows overlap, as dummy weights' do, only the memory under them is sent, and the view is
    of that. So it is with `as_stored`, whatever lies between the values.
    """
    if not values.flags.writeable:  # torch takes no read-only array
        values = values.copy()
    if values.dtype.name == "bfloat16":  # nor numpy's bfloat16
        view = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    else:
        view = torch.from_numpy(values)
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    if span > 0 and (span < view.numel() or as_stored):
        return view.as_strided((span,), (1,)).to(place).as_strided(view.shape, view.stride())
    return view

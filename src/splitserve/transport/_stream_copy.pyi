import numpy as np
from numpy.typing import NDArray

def copy_pieces(pieces: NDArray[np.int64]) -> None:
    """Each row is a source address, a target address and a size. None is checked."""

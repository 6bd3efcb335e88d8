"""The shapes that the kernels can't run. `csrc/program.cpp` enforces the same limits."""

from splitserve.errors import ConfigError
from splitserve.models.spec import ModelSpec

_MAX_HEAD_DIM = 256
_MIN_PAGE_KEY_VALUES = 32


def check_supported(model: ModelSpec, block_size: int) -> None:
    for head_dim in {layer.mixer.cache.head_dim for layer in model.layers}:
        if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
            raise ConfigError(
                f"the native back end needs an even head size of at most {_MAX_HEAD_DIM}, and this "
                f"model's is {head_dim}; use --backend reference"
            )
        smallest = 2 * -(-_MIN_PAGE_KEY_VALUES // (2 * head_dim))
        if block_size % 2 or block_size < smallest:
            raise ConfigError(
                f"the native back end needs an even --block-size of at least {smallest}, not "
                f"{block_size}; multiples of 16 are the fastest"
            )

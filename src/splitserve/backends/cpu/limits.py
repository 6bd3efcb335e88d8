"""The shapes that the kernels can't run. `csrc/attention.cpp` enforces the same limits."""

from splitserve.errors import ConfigError
from splitserve.models.cache_groups import KVCacheSpec
from splitserve.models.spec import ModelSpec

_MAX_HEAD_DIM = 512
_MIN_PAGE_KEY_VALUES = 32


def check_supported(model: ModelSpec, block_size: int) -> None:
    caches = {layer.mixer.cache for layer in model.layers.distinct}
    for head_dim in {cache.head_dim for cache in caches if isinstance(cache, KVCacheSpec)}:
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

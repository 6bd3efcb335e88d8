"""The shapes that the kernels can't run. Recording in `csrc/` enforces the same limits."""

from splitserve.errors import ConfigError
from splitserve.models.cache_groups import KVCacheSpec
from splitserve.models.layers.delta_rule import DeltaRuleSpec
from splitserve.models.layers.latent_attention import LatentAttentionSpec
from splitserve.models.spec import ModelSpec

_MAX_HEAD_DIM = 512
_MIN_PAGE_KEY_VALUES = 32
_MAX_LATENT_RANK = 512
_MAX_LATENT_ROPE = 128
_MAX_LATENT_HEAD_DIM = 512
_MAX_STATE_DIM = 256
_MAX_CONV_SIZE = 8


def check_supported(model: ModelSpec, block_size: int) -> None:
    for layer in model.layers.distinct:
        _check_mixer(layer.mixer)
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


def _check_mixer(mixer: object) -> None:
    match mixer:
        case LatentAttentionSpec():
            _check_size("kv_lora_rank", mixer.rank, _MAX_LATENT_RANK)
            _check_size("qk_rope_head_dim", mixer.rope_dim, _MAX_LATENT_ROPE)
            _check_size("qk_nope_head_dim", mixer.key_dim, _MAX_LATENT_HEAD_DIM)
        case DeltaRuleSpec():
            _check_size("linear_key_head_dim", mixer.key_dim, _MAX_STATE_DIM)
            _check_size("linear_value_head_dim", mixer.value_dim, _MAX_STATE_DIM)
            _check_size("linear_conv_kernel_dim", mixer.conv_size, _MAX_CONV_SIZE)


def _check_size(field: str, size: int, most: int) -> None:
    if size > most:
        raise ConfigError(
            f"the native back end needs a {field} of at most {most}, and this model's is {size}; "
            "use --backend reference"
        )

"""From the `--profile` argument to costs."""

from splitserve.planning.costs import Costs
from splitserve.planning.roofline import GPUS, estimate
from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import ConfigError
from splitserve.spec.model import DTYPE_BYTES, ModelSource

PROFILE_HELP = (
    "a file from `splitserve profile`, one in DistServe's format, or a GPU to estimate for: "
    + ", ".join(GPUS)
)


def load_costs(profile: str, config: EngineConfig, model: ModelSource) -> Costs:
    """Only the model's config is used, so it may have been found without its weights."""
    dtype = model.stored_dtype if config.dtype == "auto" else config.dtype
    if gpu := GPUS.get(profile.upper()):
        return estimate(gpu, model.spec, dtype, DTYPE_BYTES[dtype])
    raise ConfigError(f"--profile is {PROFILE_HELP}; not {profile!r}")

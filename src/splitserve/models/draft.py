"""Pairing a model with a draft model, whose layers follow its own in the cache groups."""

from msgspec.structs import replace

from splitserve.errors import ModelError
from splitserve.models.spec import ModelSource, ModelSpec


def with_draft_model(model: ModelSource, draft: ModelSource) -> ModelSource:
    if fault := _fault(model.spec, draft.spec):
        raise ModelError(f"{draft.name} can't draft for {model.name}: {fault}")
    return replace(model, spec=replace(model.spec, draft=draft.spec), draft=draft)


def _fault(model: ModelSpec, draft: ModelSpec) -> str | None:
    if draft.vocab_size != model.vocab_size:
        return (
            f"its vocabulary has {draft.vocab_size:,} tokens, and the model's "
            f"{model.vocab_size:,}; use one with the same vocabulary"
        )
    if draft.has_state:
        return "it has a recurrent state, which can't take back a token; use one that has none"
    if model.has_state and any(layer.mixer.cache.window for layer in draft.layers.distinct):
        return "a sliding window can't share a cache with a recurrent state; use one that has none"
    if draft.embedding.learned_positions and draft.max_positions < model.max_positions:
        return f"it has only {draft.max_positions:,} positions; use one with as many as the model"
    return None

"""Whether a draft model's token ids mean what the model's do."""

from dataclasses import replace
from pathlib import Path

from splitserve.config.engine import EngineConfig
from splitserve.errors import ModelError
from splitserve.frontend.tokenization.loading import load_tokenizer
from splitserve.frontend.tokenization.tokenizer import Tokenizer
from splitserve.models.spec import ModelSource

_COMPARED = 4096
_MOST_RENAMED = 0.05  # a fine-tune may give reserved tokens other names


def check_draft_vocabulary(
    config: EngineConfig, draft: ModelSource, tokenizer: Tokenizer, hide_torch: bool
) -> None:
    """A draft model that comes with no tokenizer passes."""
    path = str(Path(draft.folder, draft.gguf_file or ""))
    try:
        its_own = load_tokenizer(replace(config, tokenizer=None), path, hide_torch=hide_torch)
    except ModelError:
        return
    size = draft.spec.vocab_size
    ids = range(0, size, max(1, size // _COMPARED))
    others = [each for each in ids if its_own.id_to_token(each) != tokenizer.id_to_token(each)]
    if len(others) > _MOST_RENAMED * len(ids) and not draft.dummy_weights:
        theirs, ours = (each.id_to_token(others[0]) for each in (its_own, tokenizer))
        raise ModelError(
            f"{draft.name} can't draft for {config.model}: its token {others[0]} is {theirs!r}, "
            f"and the model's is {ours!r}; use one with the same vocabulary"
        )

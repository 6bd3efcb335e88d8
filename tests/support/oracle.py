"""What transformers computes in float32: the definition of a right answer."""

import functools
import os


class Oracle:
    def __init__(self, model):
        self._folder = model if os.path.isdir(model) else _downloaded(model)
        self._continuations = {}

    @functools.cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder)

    @functools.cached_property
    def _model(self):
        import torch
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(self._folder, dtype=torch.float32)
        return model.eval().requires_grad_(False)

    def logits(self, token_ids):
        """A numpy array of `[tokens, vocab]`: row `i` scores the token after `token_ids[i]`."""
        import torch

        return self._model(torch.tensor([list(token_ids)]), use_cache=False).logits[0].numpy()

    def greedy(self, prompt_ids, n):
        """The next `n` tokens, going on past any end of sequence."""
        import torch

        output = self._continuations.setdefault(tuple(prompt_ids), [])
        unread, cache = [*prompt_ids, *output], None
        while len(output) < n:
            step = self._model(
                torch.tensor([unread]), past_key_values=cache, use_cache=True, logits_to_keep=1
            )
            unread, cache = [int(step.logits[0, -1].argmax())], step.past_key_values
            output += unread
        return output[:n]


def oracle(model):
    """The oracle for a folder or a Hugging Face name, loaded once."""
    return _oracle(os.fspath(model))


_oracle = functools.cache(Oracle)


def _downloaded(name):
    from splitserve.models.hub import fetch

    return str(fetch(name, weights=True))

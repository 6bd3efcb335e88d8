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
        from transformers import AutoModelForCausalLM, GenerationConfig

        model = AutoModelForCausalLM.from_pretrained(self._folder, dtype=torch.float32)
        model.generation_config = GenerationConfig()  # greedy, with no end of sequence
        return model.eval().requires_grad_(False)

    def logits(self, token_ids):
        """A numpy array of `[tokens, vocab]`: row `i` scores the token after `token_ids[i]`."""
        import torch

        return self._model(torch.tensor([list(token_ids)]), use_cache=False).logits[0].numpy()

    def greedy(self, prompt_ids, n):
        """The next `n` tokens, going on past any end of sequence."""
        import torch

        output = self._continuations.setdefault(tuple(prompt_ids), [])
        if len(output) < n:
            known = torch.tensor([[*prompt_ids, *output]])
            whole = self._model.generate(
                known, attention_mask=torch.ones_like(known), max_new_tokens=n - len(output)
            )
            output += whole[0, known.shape[1] :].tolist()
        return output[:n]

    def assert_greedy(self, prompt_ids, output, n):
        """The same check as `output == greedy(prompt_ids, n)`, in one pass: for long outputs."""
        logits = self.logits([*prompt_ids, *output])[len(prompt_ids) - 1 : -1]
        assert (len(output), output) == (n, logits.argmax(axis=1).tolist())


def oracle(model):
    """The oracle for a folder or a Hugging Face name, loaded once."""
    return _oracle(os.fspath(model))


_oracle = functools.cache(Oracle)


def _downloaded(name):
    from splitserve.models.hub import fetch

    return str(fetch(name, weights=True))

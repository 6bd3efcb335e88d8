"""What transformers computes in float32: the definition of a right answer."""

import contextlib
import functools
import os

import numpy as np

from splitserve.models.routing import Routing
from testkit.checkpoints import PROSE
from testkit.routing import near_ties

# What the order of a sum may change in a log-probability, in nats.
_FLOAT32_TOLERANCE = 2e-3
# transformers' own worst error in bfloat16 is about this many times its root mean square, which
# varies less from one CPU to the next. For SmolLM2-135M, that makes 0.4 nats.
_BFLOAT16_HEADROOM = 7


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
        return self._loaded("float32")

    def _loaded(self, dtype):
        from transformers import AutoModelForCausalLM, GenerationConfig

        model = AutoModelForCausalLM.from_pretrained(self._folder, dtype=dtype)
        model.generation_config = GenerationConfig()  # greedy, with no end of sequence
        return model.eval().requires_grad_(False)

    def logits(self, token_ids):
        """A numpy array of `[tokens, vocab]`: row `i` scores the token after `token_ids[i]`."""
        import torch

        return self._model(torch.tensor([list(token_ids)]), use_cache=False).logits[0].numpy()

    def near_ties(self, token_ids):
        """For each token, whether rounding could change its experts in any layer."""
        import torch

        ties, config = [np.zeros(len(token_ids), bool)], self._model.config

        def note(router, inputs, outputs):
            bias = inputs[1].numpy() if len(inputs) > 1 else 0.0  # only MiniMax passes one
            routing = Routing(
                count=config.num_local_experts,
                top_k=config.num_experts_per_tok,
                scoring="sigmoid" if len(inputs) > 1 else "softmax",
            )
            ties.append(near_ties(outputs[0].numpy(), routing, bias))

        routers = [m for m in self._model.modules() if type(m).__name__.endswith("TopKRouter")]
        with contextlib.ExitStack() as hooks:
            for router in routers:
                hooks.enter_context(router.register_forward_hook(note))
            if routers:
                self._model.base_model(torch.tensor([list(token_ids)]), use_cache=False)
        return np.any(ties, axis=0)

    def tolerance(self, dtype):
        """How far a log-probability computed in `dtype` may be from this oracle's, in nats."""
        if dtype == "float32":
            return _FLOAT32_TOLERANCE
        assert dtype == "bfloat16"
        return _BFLOAT16_HEADROOM * self._bfloat16_error

    @functools.cached_property
    def _bfloat16_error(self):
        """transformers' own in bfloat16: a root mean square over the likeliest tokens of a text."""
        import torch

        token_ids = torch.tensor([self.tokenizer.encode(PROSE)[:64]])
        exact, rounded = (
            model(token_ids, use_cache=False).logits[0].double().log_softmax(1)
            for model in (self._model, self._loaded("bfloat16"))
        )
        return (rounded - exact).gather(1, exact.topk(20).indices).square().mean().sqrt().item()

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
    from splitserve.models.loader.hub import fetch

    return str(fetch(name, weights=True))

"""What transformers computes in float32: the definition of a right answer."""

import contextlib
import functools
import os
import re

import numpy as np

from splitserve.models.routing import Routing
from testkit.checkpoints import PROSE
from testkit.routing import near_ties

# What the order of a sum may change in a log-probability, in nats.
_FLOAT32_TOLERANCE = 2e-3
# transformers' own worst error in bfloat16 is about this many times its root mean square, which
# varies less from one CPU to the next. For SmolLM2-135M, that makes 0.4 nats.
_BFLOAT16_HEADROOM = 7
_ROUTER = re.compile("(Top[Kk]|Text)Router$")


class Oracle:
    def __init__(self, model, *, int8_activations=False):
        """With `int8_activations`, the tolerance also allows for the integer kernels' rounding."""
        self._int8_activations = int8_activations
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

        ties = [np.zeros(len(token_ids), bool)]

        def note(router, inputs, outputs):
            # MiniMax passes its bias in, and Gemma's router gives the softmax of its logits.
            bias = inputs[1] if len(inputs) > 1 else getattr(router, "e_score_correction_bias", 0)
            logits = outputs[0].log() if hasattr(router, "per_expert_scale") else outputs[0]
            ties.append(near_ties(logits.numpy(), self._routing(router), np.asarray(bias)))

        if self._routers:
            with self._routers_hooked(note):
                self._model.base_model(torch.tensor([list(token_ids)]), use_cache=False)
        return np.any(ties, axis=0)

    def logits_past_a_near_tie(self, token_ids):
        """The last row of `logits`, once for each layer in which that token's experts nearly tie.

        In that layer it takes the best expert that lost, in place of the worst that won.
        """
        ties = []

        def note(router, inputs, outputs):
            logits, routing = outputs[0].numpy(), self._routing(router)
            if near_ties(logits, routing)[-1]:
                ties.append((router, np.argsort(-logits[-1])[routing.top_k]))

        def swap(loser, router, inputs, outputs):
            _, weights, experts = outputs
            experts[-1, weights[-1].argmin()] = int(loser)

        with self._routers_hooked(note):
            self.logits(token_ids)
        for router, loser in ties:
            with router.register_forward_hook(functools.partial(swap, loser)):
                row = self.logits(token_ids)[-1]
            yield row

    @functools.cached_property
    def _routers(self):
        return [m for m in self._model.modules() if _ROUTER.search(type(m).__name__)]

    @contextlib.contextmanager
    def _routers_hooked(self, hook):
        with contextlib.ExitStack() as hooks:
            for router in self._routers:
                hooks.enter_context(router.register_forward_hook(hook))
            yield

    def _routing(self, router):
        config = self._model.config
        if config.model_type == "deepseek_v3":
            groups = {"groups": config.n_group, "top_groups": config.topk_group}
            return Routing(count=0, top_k=router.top_k, scoring="sigmoid", **groups)
        top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
        scoring = "sigmoid" if config.model_type == "minimax_m2" else "softmax"
        return Routing(count=0, top_k=top_k, scoring=scoring)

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
        narrow = self._loaded("bfloat16")
        for name, module in narrow.named_modules():
            if self._int8_activations and name.endswith("_proj"):
                module.register_forward_pre_hook(_rounded_to_int8)
        exact, rounded = (
            model(token_ids, use_cache=False).logits[0].double().log_softmax(1)
            for model in (self._model, narrow)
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


def _rounded_to_int8(_, inputs):
    """With a scale for each 32 inputs."""
    runs = inputs[0].float().unflatten(-1, (-1, 32))
    scales = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((runs / scales).round() * scales).flatten(-2).to(inputs[0].dtype)


def oracle(model):
    """The oracle for a folder or a Hugging Face name, loaded once."""
    return _oracle(os.fspath(model))


_oracle = functools.cache(Oracle)


def _downloaded(name):
    from splitserve.models.loader.hub import fetch

    return str(fetch(name, weights=True))

"""The `logits` stage's check, for a mixture of experts.

Where two experts nearly tie, rounding picks either, and that moves the logits by far more than
rounding does. So transformers is made to take the experts that we chose, and the choices are judged
apart: ours may differ from the oracle's about as often as those of transformers' own bfloat16.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.harness import Case, Sequences
from benchmarks.gpu.results import Figure
from benchmarks.gpu.stages.logits import Judge, Outputs, prompts_case, random_model, stepped
from splitserve.backends.cuda.kernels.experts import Experts
from splitserve.models.loader.source import find_model
from splitserve.models.spec import ModelSource
from splitserve.protocol.step import Chunk

_LAYERS = 2
_CHOICES_LIMIT = 1.5
_CHANCE = 5  # added to both counts of differing choices, since a small count is mostly chance


def check_logits(bench: Bench, label: str, folder: Path) -> None:
    names = {f"{label} logits, {mode}": mode == "eager" for mode in ("eager", "graph")}
    if not any(map(bench.wants, names)):
        return
    rounded = random_model(bench, folder, _LAYERS)
    rounded.set_experts_implementation("eager")  # the others need bfloat16 on some GPUs
    rounded.save_pretrained(folder / "checkpoint")
    source, case = find_model(folder / "checkpoint"), prompts_case(bench)
    bench.log("the checkpoint is saved")
    for name in filter(bench.wants, names):
        outputs, choices = _stepped(bench, source, case, enforce_eager=names[name])
        judge = _JudgeOfOurChoices(bench, rounded, Sequences(source.spec, case).prompts, choices)
        judge.check(name, outputs)
        exact, theirs = judge.own_choices
        ours = torch.cat(choices)
        our_count, their_count = (_differing(each, exact) for each in (ours, theirs))
        bench.record(
            Figure(
                f"{name}, other experts",
                (our_count + _CHANCE) / (their_count + _CHANCE),
                "x transformers'",
                at_most=_CHOICES_LIMIT,
                is_check=True,
                note=f"{our_count} of {len(ours)} choices; theirs {their_count}",
            )
        )


def _differing(choices: Tensor, exact: Tensor) -> int:
    return int((choices.sort().values != exact.sort().values).any(1).sum())


def _stepped(
    bench: Bench, source: ModelSource, case: Case, *, enforce_eager: bool
) -> tuple[Outputs, list[Tensor]]:
    """Also the experts of each position: for each sequence in turn, a tensor for each layer."""
    route, most = Experts.route, sum(tokens for _, tokens in case.spans)
    shape = _LAYERS, most, source.spec.experts.routing.top_k
    latest = torch.zeros(shape, dtype=torch.int64, device=bench.device.place)
    layers, kept = {}, defaultdict(list)

    def keeping_choices(experts, x, *arguments):
        routes = route(experts, x, *arguments)
        latest[layers.setdefault(id(experts), len(layers)), : len(x)] = routes.experts
        return routes

    def after_step(chunks: Sequence[Chunk]) -> None:
        sizes = [len(chunk.token_ids) for chunk in chunks]
        for chunk, mine in zip(chunks, latest[:, : sum(sizes)].split(sizes, 1), strict=True):
            kept[chunk.sequence].append(mine[: len(layers)].clone())

    with mock.patch.object(Experts, "route", keeping_choices):
        outputs = stepped(bench, source, case, enforce_eager=enforce_eager, after_step=after_step)
    return outputs, [layer for sequence in sorted(kept) for layer in torch.cat(kept[sequence], 1)]


class _JudgeOfOurChoices(Judge):
    def __init__(
        self, bench: Bench, rounded: torch.nn.Module, prompts: list[list[int]], ours: list[Tensor]
    ) -> None:
        super().__init__(bench, rounded, prompts)
        self._ours = ours
        self.own_choices: list[Tensor] = []  # the oracle's, and then those in bfloat16

    def _logprobs(self, model: torch.nn.Module, tokens: Tensor) -> Tensor:
        topk, own = torch.topk, []

        def taking_ours(scores: Tensor, *arguments: object, **named: object):
            chosen = self._ours[len(own)]
            own.append(topk(scores, *arguments, **named).indices)
            return torch.return_types.topk((scores.gather(1, chosen), chosen))

        with mock.patch("torch.topk", taking_ours):
            logprobs = super()._logprobs(model, tokens)
        assert len(own) == len(self._ours), "transformers no longer routes with torch.topk"
        self.own_choices.append(torch.cat(own))
        return logprobs

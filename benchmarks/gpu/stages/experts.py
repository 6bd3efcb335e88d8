"""Mixtures of experts: logits, the op alone against vLLM's times, and whole steps.

The shapes are Qwen3-30B-A3B's and, for logits, gpt-oss-20b's too, unless `--model` gives another.
"""

import gc
import json
import statistics
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from benchmarks.gpu.bench import DTYPE, Bench, SkippedError
from benchmarks.gpu.expert_logits import check_logits
from benchmarks.gpu.expert_op import expert_calls, random_experts
from benchmarks.gpu.harness import Case, Harness
from benchmarks.gpu.results import Figure
from benchmarks.gpu.schemes import quantised
from benchmarks.gpu.stages.kernels import measured_rows
from benchmarks.gpu.timing import Limits, graph_seconds, measure_limits
from splitserve.models import footprint
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import LayerStack
from splitserve.models.loader.source import find_model
from splitserve.models.spec import ModelSource, ModelSpec

_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "sliding_window": 128,
}
_SMALL_VOCAB = {"vocab_size": 16384}  # the logits' checkpoints are then quick to write
_USUAL_TOKENS = (1, 8, 64, 256, 2048, 8192)


def run(bench: Bench) -> None:
    if bench.settings.model:
        source, checked = bench.source, {"model": bench.model_folder}
        if source.spec.experts is None:
            raise SkippedError("--model has no experts")
    else:
        source = find_model(_written(bench, "whole", _QWEN3_30B), dummy_weights=True)
        configs = {"qwen3": _QWEN3_30B, "gpt-oss": _GPT_OSS_20B}
        checked = {name: _written(bench, name, c | _SMALL_VOCAB) for name, c in configs.items()}
    for label, folder in checked.items():
        check_logits(bench, label, folder)
    if bench.settings.data:
        _record_op(bench, source.spec)
    limits = cache(partial(measure_limits, bench))
    for label in (DTYPE, "4-bit", "FP8", "MXFP4"):
        if cases := _step_cases(bench, label):
            gc.collect()  # so that it has the memory of what came before
            _record_steps(bench, quantised(source, label), cases, limits())


def _written(bench: Bench, name: str, config: dict[str, object]) -> Path:
    (folder := bench.folder / name).mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"dtype": DTYPE}))
    return folder


def _record_op(bench: Bench, model: ModelSpec) -> None:
    spec, speeds = model.experts, []
    experts = cache(partial(random_experts, bench.device, spec, model.hidden_size))
    shape = {"hidden_size": model.hidden_size, "inter_size": spec.size}
    shape |= {"num_experts": spec.routing.count, "topk": spec.routing.top_k}
    columns, whole = ["distribution", "num_tokens"], {"moe_tp_size": 1, "moe_ep_size": 1}
    rows = measured_rows(bench, "moe", columns, moe_dtype=DTYPE, **shape, **whole)
    for load, tokens, their_ms in rows:
        if bench.wants(name := f"op {load} x{tokens}", is_usual=tokens in _USUAL_TOKENS):
            calls = expert_calls(experts(), tokens, load)
            all_seconds = graph_seconds(bench.device, lambda calls=calls: [f() for f in calls])
            our_ms = 1e3 * all_seconds / len(calls)
            speeds.append(their_ms / our_ms)
            note = f"{1e3 * our_ms:.1f} us; vLLM {1e3 * their_ms:.1f}"
            bench.record(Figure(name, speeds[-1], "x vLLM's speed", note=note))
    if speeds:
        mean, note = statistics.geometric_mean(speeds), f"geometric mean of {len(speeds)}"
        bench.record(Figure("op", mean, "x vLLM's speed", at_least=1, note=note))


def _step_cases(bench: Bench, label: str) -> list[Case]:
    context, prompt = map(bench.scaled, (1024, 4096))
    counts = map(bench.scaled, (1, 8, 64))
    cases = [Case(f"{label} decode {n}x{context}", [context] * n) for n in counts]
    cases.append(Case(f"{label} prefill {prompt}", prompts=[(0, prompt)]))
    return [case for case in cases if bench.wants(case.name)]


def _record_steps(bench: Bench, source: ModelSource, cases: list[Case], limits: Limits) -> None:
    """A decode step's bytes leave out the experts that it did not use."""
    harness, model = Harness(source, bench.device, cases), source.spec
    bench.log("the model is loaded")
    layers = sum(isinstance(layer.ffn, ExpertsSpec) for layer in model.layers)
    routing, expert_bytes = model.experts.routing, _expert_bytes(model)
    for case in cases:
        before = harness.backend.expert_load()
        step = harness.time(case)
        after = harness.backend.expert_load()
        pairs = routing.top_k * sum(tokens for _, tokens in case.spans)
        used = pairs * (after.reads - before.reads) / (after.tokens - before.tokens)
        unused_seconds = layers * (routing.count - used) * expert_bytes / limits.bytes_per_s
        least, unit = limits.memory_seconds(model, step.chunks) - unused_seconds, "% of bandwidth"
        if case.prompts:
            least, unit = limits.matrix_seconds(model, step.chunks), "% of matrix peak"
        note = f"{1e3 * step.seconds:.2f} ms; {used:.1f} of a layer's {routing.count} experts"
        bench.record(Figure(case.name, 100 * least / step.seconds, unit, note=note))


def _expert_bytes(model: ModelSpec) -> int:
    """What one more expert would add to a layer."""
    layer = next(each for each in model.layers if isinstance(each.ffn, ExpertsSpec))
    routing = replace(layer.ffn.routing, count=layer.ffn.routing.count + 1)
    larger = replace(layer, ffn=replace(layer.ffn, routing=routing))
    less, more = (replace(model, layers=LayerStack.of([each])) for each in (layer, larger))
    return footprint.layers_bytes(more, DTYPE) - footprint.layers_bytes(less, DTYPE)

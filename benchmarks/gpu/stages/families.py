"""The families whose cache is not plain KV: logits against transformers, and whole steps.

Each has its published widths and a few layers, with a dense MLP, since `experts` covers the rest.
"""

import gc
import json
from functools import cache, partial
from pathlib import Path

from benchmarks.gpu.bench import DTYPE, Bench
from benchmarks.gpu.harness import Case, Harness, Sequences
from benchmarks.gpu.stages.logits import Judge, prompts_case, random_model, stepped
from benchmarks.gpu.stages.steps import record_steps
from benchmarks.gpu.timing import measure_limits
from splitserve.models.loader.source import find_model

_SHARED = {"vocab_size": 16384, "max_position_embeddings": 32768, "dtype": DTYPE}
_CONFIGS = {
    "deepseek": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 3,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "hidden_size": 2816,
        "intermediate_size": 2112 + 8 * 704,  # the columns that a token goes through
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
}
_MOST_LAYERS = 6
_MATRIX_TARGET = 60  # percent


def run(bench: Bench) -> None:
    limits = cache(partial(measure_limits, bench))
    for label, folder in _folders(bench).items():
        _check_logits(bench, label, folder)
        if cases := _step_cases(bench, label):
            gc.collect()  # so that it has the memory of what came before
            harness = Harness(find_model(folder, dummy_weights=True), bench.device, cases)
            record_steps(bench, harness, cases, limits(), _MATRIX_TARGET)


def _folders(bench: Bench) -> dict[str, Path]:
    if bench.settings.model:
        return {"model": bench.model_folder}
    for label, config in _CONFIGS.items():
        (bench.folder / label).mkdir()
        (bench.folder / label / "config.json").write_text(json.dumps(config | _SHARED))
    return {label: bench.folder / label for label in _CONFIGS}


def _check_logits(bench: Bench, label: str, folder: Path) -> None:
    names = {f"{label} logits, {mode}": mode == "eager" for mode in ("eager", "graph")}
    if not any(map(bench.wants, names)):
        return
    rounded = random_model(bench, folder, _MOST_LAYERS)
    rounded.save_pretrained(folder / "checkpoint")
    source, case = find_model(folder / "checkpoint"), prompts_case(bench)
    judge = Judge(bench, rounded, Sequences(source.spec, case).prompts)
    for name in filter(bench.wants, names):
        judge.check(name, stepped(bench, source, case, enforce_eager=names[name]))


def _step_cases(bench: Bench, label: str) -> list[Case]:
    short, long, batch, prompt = map(bench.scaled, (1000, 30_000, 64, 4096))
    streams = (1, short), (1, long), (batch, short)
    cases = [Case(f"{label} decode {n}x{context}", [context] * n) for n, context in streams]
    cases.append(Case(f"{label} prefill {prompt}", prompts=[(0, prompt)]))
    return [case for case in cases if bench.wants(case.name)]

"""Times one stream of a model that is too large for this machine, from its config alone.

It keeps some of the layers, at their real widths and with dummy weights. The vocabulary is cut in
the same ratio, so that the head keeps its share of a step. A decode's context is not computed.
Steps are timed and counted as in `benchmarks.step`.
"""

import argparse

from msgspec.structs import replace

from benchmarks.cases import StepCase
from benchmarks.step import measure, positive, print_report
from splitserve.errors import ConfigError, SplitserveError
from splitserve.models.footprint import weight_bytes
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import LayerSpec, LayerStack
from splitserve.models.loader.source import find_model
from splitserve.models.spec import ModelSpec
from splitserve.runtime.resources.cgroups import find_memory
from splitserve.runtime.resources.cpu_placement import find_cores


def cut(model: ModelSpec, kept: range, experts: int | None = None) -> ModelSpec:
    """Unquantised, and with only that many `experts` in a layer, if a number is given."""
    if not kept or kept.start < 0 or kept.stop > model.num_layers:
        raise ConfigError(f"--layers must be some of 0:{model.num_layers}")
    vocab_size = max(1, model.vocab_size * len(kept) // model.num_layers)
    return replace(
        model,
        embedding=replace(model.embedding, vocab_size=vocab_size),
        layers=LayerStack.of(_cut_layer(model.layers[n], kept, experts, vocab_size) for n in kept),
        quantization=None,
        block_quantization=None,
    )


def _cut_layer(layer: LayerSpec, kept: range, experts: int | None, vocab_size: int) -> LayerSpec:
    if (source := layer.mixer.kv_from) is not None:
        if source not in kept:
            raise ConfigError(f"--layers must include layer {source}, whose KV later ones read")
        layer = replace(layer, mixer=replace(layer.mixer, kv_from=source - kept.start))
    if inputs := layer.per_layer_input:
        layer = replace(layer, per_layer_input=replace(inputs, vocab_size=vocab_size))
    if experts and isinstance(ffn := layer.ffn, ExpertsSpec):
        rule = ffn.routing
        fewest = max(-(-rule.top_k // rule.top_groups), 2) * rule.groups
        if experts < fewest or experts % rule.groups:
            raise ConfigError(f"--experts must be at least {fewest}, in {rule.groups} equal groups")
        layer = replace(layer, ffn=replace(ffn, routing=replace(rule, count=experts)))
    return layer


def layer_range(text: str) -> range:
    first, _, end = text.rpartition(":")
    return range(int(first or 0), int(end))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--layers", type=layer_range, default="1:5", help="N, or FIRST:END")
    parser.add_argument("--experts", type=positive, help="in a layer, if all of them don't fit")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--threads", type=positive, default=find_cores().usable)
    parser.add_argument("--contexts", type=positive, nargs="+", default=[1000, 30_000])
    parser.add_argument("--prompt", type=positive, default=1024, help="tokens in the prefill")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    args = parser.parse_args()

    cases = [StepCase(f"decode, context {length}", 1, 1, length) for length in args.contexts]
    cases.append(StepCase(f"prefill, {args.prompt} tokens", 1, args.prompt, args.prompt))
    try:
        source = find_model(args.model, dummy_weights=True)
        if max(*args.contexts, args.prompt) > source.spec.max_positions:
            parser.error(f"{args.model} has only {source.spec.max_positions} positions")
        model = cut(source.spec, args.layers, args.experts)
        if (size_bytes := weight_bytes(model, args.dtype)) > find_memory().free_bytes:
            parser.error(f"{size_bytes / 2**30:.0f} GiB won't fit; use fewer --layers or --experts")
        name = f"layers {args.layers.start}:{args.layers.stop} of {source.name}"
        source = replace(source, name=name, spec=model)
        report = measure(source, args.dtype, args.threads, cases, args.rounds)
    except SplitserveError as error:
        parser.error(str(error))
    print_report(report, args.json)


if __name__ == "__main__":
    main()

"""Compares splitserve with vLLM, OpenVINO GenAI and llama.cpp, in turns on the same cores.

The tables go to standard output as Markdown. docs/peers.md gives the method.
"""

import argparse
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import msgspec

from benchmarks.peers.comparison import Comparison
from benchmarks.peers.install import PeerEnvironment, Unavailable
from benchmarks.peers.isolation import require_no_route, run_isolated
from benchmarks.peers.model_files import GGUF_TYPES
from benchmarks.peers.results import Plan, Results
from benchmarks.peers.systems import ROWS, SYSTEMS, USUAL_ROWS, HostCpu
from benchmarks.peers.table import markdown
from benchmarks.probe import cpu_name
from splitserve.backends.cpu.isa import chosen_isa
from splitserve.errors import ConfigError, SplitserveError
from splitserve.models.loader.source import find_model
from splitserve.models.spec import ModelSpec

_CHECKOUT = Path(__file__).parents[2]
_GROUPS = {
    "ours": [name for name, system in SYSTEMS.items() if system.side != "peer"],
    "peers": [name for name, system in SYSTEMS.items() if system.side == "peer"],
}
# For a model with experts. At that size, memory has no room for more systems at once.
_EXPERTS_DEFAULTS = {
    "--systems": "auto,vllm,llama.cpp,llama.cpp-256",
    "--rows": "one-stream,prefill,streams,chat",
    "--prefill": "512",
}
_GGUF_DEFAULTS = {
    "--systems": "auto,bfloat16,openvino,llama.cpp",
    "--rows": "one-stream,prefill,streams",
    "--rounds": "3",
    "--one-stream": "16,32",
    "--prefill": "512",
    "--streams": "8,32,32",
}
# A token takes 3.6 times the arithmetic in Granite 3.1 1B-A400M that it does in SmolLM2-135M.
_EXPERTS_TIME_SCALE = 3.5
_BEGAN = time.monotonic()


def main() -> int:
    args = _parser().parse_args()
    try:
        if args.show:
            print(markdown(Results.load(args.show)))
            return 0
        return _measure(args) if args.inside else _prepare(args)
    except (SplitserveError, Unavailable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _prepare(args: argparse.Namespace) -> int:
    """Does all that needs the network, then runs this program again where there is none."""
    model = find_model(args.model)
    folder, plan = args.folder.absolute(), _plan(args, model.spec)
    if plan.longest > model.spec.max_positions:
        raise ConfigError(
            f"{plan.model} has {model.spec.max_positions} positions, not {plan.longest}"
        )
    results = Results(cpu=cpu_name(), cores=len(HostCpu.here().cores), isa=chosen_isa(), plan=plan)
    if plan.gguf:  # its tools make the file
        PeerEnvironment(folder, "llama.cpp").install(_log_progress)
    for peer in dict.fromkeys(SYSTEMS[name].engine for name in plan.systems):
        try:
            if peer != "splitserve":
                PeerEnvironment(folder, peer).install(_log_progress)
        except Unavailable as error:
            _log_progress(f"{peer} drops out: {error}")
            names = (name for name in plan.systems if SYSTEMS[name].engine == peer)
            results.failures.update(dict.fromkeys(names, str(error)))
    output = (args.output or folder / time.strftime("results/%Y%m%d-%H%M%S.json")).absolute()
    for each in (folder / "logs", output.parent):
        each.mkdir(parents=True, exist_ok=True)
    results.save(output)
    os.chdir(_CHECKOUT)  # where the wrappers are imported from
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    words = ["--inside", "--folder", str(folder), "--output", str(output), "--model", model.folder]
    return run_isolated([sys.executable, "-m", __package__, *words])


def _measure(args: argparse.Namespace) -> int:
    require_no_route()
    # The first process of a PID namespace ignores any signal that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = Results.load(args.output)
    try:
        Comparison(results, find_model(args.model), args.folder, args.output, _log_progress).run()
    finally:
        results.save(args.output)
        print(markdown(results), flush=True)
        _log_progress(f"the raw results are in {args.output}")
    return 1 if results.failures else 0


def _plan(args: argparse.Namespace, model: ModelSpec) -> Plan:
    has_experts = model.experts is not None
    if has_experts or args.gguf:
        args = _parser(_GGUF_DEFAULTS if args.gguf else _EXPERTS_DEFAULTS).parse_args()
    chosen = {name for word in args.systems for name in _GROUPS.get(word, [word])}
    if not args.gguf:
        chosen.discard("bfloat16")  # which `auto` is then
    elif any(SYSTEMS[name].engine == "vllm" for name in chosen):
        raise ConfigError("vLLM is not compared on GGUF files; leave it out of --systems")
    if "agent" in args.rows and len(args.rows) > 1:
        raise ConfigError("the agent row needs servers with other settings, so run it alone")
    systems = [
        name for name, each in SYSTEMS.items() if name in chosen and set(each.rows) & set(args.rows)
    ]
    if not systems:
        raise ConfigError("none of those systems runs any of those rows")
    if min(args.one_stream[1], args.streams[2]) < 2:
        raise ConfigError("a stream needs at least 2 tokens out")
    if args.requests < 2:
        raise ConfigError("a rate needs at least 2 requests")
    usual_scale = _EXPERTS_TIME_SCALE if has_experts else 1.0
    settled = {
        "systems": systems,
        "time_scale": args.time_scale or usual_scale * (1.0 if HostCpu.here().has_bf16 else 2.0),
        "has_experts": has_experts,
    }
    return msgspec.convert(vars(args) | settled, Plan)


def _log_progress(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _BEGAN), 60)
    print(f"{minutes:2}:{seconds:02} {text}", file=sys.stderr, flush=True)


def _parser(defaults: Mapping[str, str] = {}) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)

    def add(flag: str, kind: Callable, default: object, meaning: str, **more: object) -> None:
        default = defaults.get(flag, default)
        shown = f" (default: {default})" if default else ""
        default = None if default is None else str(default)
        parser.add_argument(flag, type=kind, default=default, help=meaning + shown, **more)

    systems, whole, number = [*SYSTEMS, *_GROUPS], _positive(int), _positive(float)
    add("--model", str, "HuggingFaceTB/SmolLM2-135M-Instruct", "a Hugging Face name or a folder")
    add("--systems", _names(systems), "ours,peers", f"some of {', '.join(systems)}")
    add("--rows", _names(ROWS), ",".join(USUAL_ROWS), "some of these, or agent alone")
    add("--gguf", str, None, "quantise the model to this type", choices=GGUF_TYPES)
    add("--rounds", whole, 5, "turns at one-stream and prefill; the slower rows take fewer")
    add("--goodput-minutes", number, 40, "no goodput run begins after this long")
    add("--one-stream", _counts(2), "128,128", "tokens", metavar="IN,OUT")
    add("--prefill", whole, 1024, "tokens in the prefill row's prompt")
    add("--streams", _counts(3), "16,256,128", "streams at once, and tokens", metavar="N,IN,OUT")
    add("--long-prompt", whole, 2000, "tokens in each interfering prompt")
    add("--requests", whole, 40, "different requests in a goodput run")
    add("--length-scale", number, 1, "multiplies the lengths of the goodput rows")
    add("--pool-tokens", whole, 8192, "our KV pool in the agent row, before --length-scale")
    add("--time-scale", number, None, "multiplies the objectives; docs/peers.md gives the defaults")
    add("--seed", int, "0", "draws the goodput rows' lengths and arrivals")
    add("--folder", Path, _CHECKOUT / ".peers", "for the peers' environments, caches and logs")
    add("--output", Path, None, "JSON file for the raw results; by default a new one in --folder")
    add("--show", Path, None, "only print the tables of these saved results", metavar="FILE")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    return parser


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def _counts(size: int) -> Callable[[str], list[float]]:
    def counts(text: str) -> list[float]:
        if len(words := text.split(",")) != size:
            raise argparse.ArgumentTypeError(f"needs {size} numbers, with commas between")
        return [_positive(int)(word) for word in words]

    return counts


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        words = [word.strip() for word in text.split(",")]
        if unknown := [word for word in words if word not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return words

    return names


if __name__ == "__main__":
    sys.exit(main())

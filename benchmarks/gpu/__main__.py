"""Checks and times the GPU back end, from a checkout, with no network and no C++ extension.

Each stage has its own process and time-out. The exit status is 1 if a check failed or a stage did
not finish. A missed target of speed is shown, and is no failure.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.environment import ROOT, stage_environment
from benchmarks.gpu.results import table
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.stage import Settings
from benchmarks.gpu.stages import STAGES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        epilog="stages, with their time-outs:\n"
        + "\n".join(f"  {s.name:<9}{s.timeout_s:>4g} s  {s.summary}" for s in STAGES.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "stages",
        nargs="*",
        metavar="STAGE[:TEXT,...]",
        help="by default all; with TEXT, only the stage's cases whose names hold one of them",
    )
    add("--data", type=Path, metavar="FOLDER", help="measurements of peers; see docs/gpu.md")
    add("--all-cases", action="store_true", help="every shape and run in --data, not a sample")
    add(
        "--results",
        type=Path,
        metavar="FILE",
        default=ROOT / "build/gpu-results.jsonl",
        help="each stage appends a line of JSON (build/gpu-results.jsonl)",
    )
    add("--time-limit", type=_seconds, metavar="SECONDS", default=570, help="for all stages (570)")
    add("--stage-timeout", type=_seconds, metavar="SECONDS", help="in place of each stage's own")
    add("--wheels", type=Path, metavar="FOLDER", default=ROOT / ".whl", help="for missing packages")
    add("--model", type=Path, metavar="FOLDER", help="only its shape is used (Llama-3.1-8B's)")
    add(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda",
        help="cpu: interpreted, and scaled down",
    )
    return parser


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1,000,000")
    return seconds


def _has_gpu() -> bool:
    script = ROOT / "src/splitserve/backends/cuda/driver.py"  # it fails if there is none
    try:
        subprocess.run([sys.executable, "-I", script], capture_output=True, check=True, timeout=60)
    except subprocess.SubprocessError:
        return False
    return True


def main() -> int:
    parser = _parser()
    args = parser.parse_intermixed_args()
    chosen = [word.partition(":") for word in args.stages or STAGES]
    if unknown := [name for name, _, _ in chosen if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(STAGES)}")
    if args.data and not args.data.is_dir():
        parser.error(f"--data {args.data} is not a folder")
    if args.model and not (args.model / "config.json").is_file():
        parser.error(f"--model {args.model} has no config.json")
    needs_gpu = args.device == "cuda" and any(STAGES[name].needs_device for name, _, _ in chosen)
    if needs_gpu and not _has_gpu():
        parser.error(
            "NVIDIA's driver shows no GPU; run the stage `host`, which needs none, or interpret "
            "the others with --device cpu --model FOLDER"
        )
    data, model = (str(path.resolve()) if path else None for path in (args.data, args.model))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as packages:
        try:
            runner = Runner(args.results, args.time_limit, args.stage_timeout)
            environment = stage_environment(args.device, args.wheels, Path(packages))
        except (OSError, subprocess.SubprocessError) as error:
            parser.exit(1, f"{parser.prog}: {error}\n")
        results = []
        for name, _, picks in chosen:
            texts = [text for text in picks.split(",") if text]
            settings = Settings(args.device, model, data, texts, args.all_cases)
            results.append(runner.run(STAGES[name], settings, environment))
    print("", *table(results), f"results are in {args.results}", sep="\n")
    return 0 if all(result.is_ok for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

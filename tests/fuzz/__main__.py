"""Fuzz the parsers for a while. An input that one accepts is changed further."""

import argparse
import logging
import random
import secrets
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.fuzz.harness import HangError
from tests.fuzz.targets import TARGETS

FINDINGS = Path("build/fuzz")
MOST_KEPT = 200


def fuzz(name, seed, seconds, folder):
    """Whether it found no fault."""
    target, rng = TARGETS[name], random.Random(f"{name} {seed}")
    samples = target.samples()
    kept, runs, accepted, deadline = list(samples), 0, 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        data, runs = target.mutate(rng.choice(rng.choice((samples, kept))), rng), runs + 1
        try:
            if target.accepts(data, folder):
                accepted += 1
                kept = [*kept[-MOST_KEPT:], data]
        except (Exception, HangError):
            FINDINGS.mkdir(parents=True, exist_ok=True)
            (FINDINGS / name).write_bytes(data)
            print(f"{name}: input {runs:,} is a fault, saved as {FINDINGS / name}")
            traceback.print_exc(-4, sys.stdout)
            return False
    print(f"{name}: {runs:,} inputs, {accepted:,} accepted, no fault", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=30, help="for each target")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # parsers warn of each value that they ignore
    print(f"seed {args.seed}")
    results = []
    for name in args.targets:
        with tempfile.TemporaryDirectory() as folder:
            results.append(fuzz(name, args.seed, args.seconds, Path(folder)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

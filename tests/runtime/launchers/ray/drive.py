"""A user's program on Ray: `python -m tests.runtime.launchers.ray.drive MODEL OPTIONS [--stay]`."""

import json
import logging
import sys
import time

import msgspec

from splitserve import SplitserveError
from testkit.checkpoints import random_prompt
from tests.support.engine import Engine

PROMPTS = [random_prompt(length, 0) for length in (1, 16, 45, 130)]
TOKENS = 12


def report(engine, title):
    tokens = engine.generate(PROMPTS, TOKENS, temperature=0)
    status = engine.clean_status()
    print(title, json.dumps({"tokens": tokens, **msgspec.to_builtins(status)}), flush=True)
    return [each.pids for each in status.instances]


def drive(model, options, stay):
    with Engine(model, launcher="ray", dtype="float32", **options) as engine:
        pids = report(engine, "outcome")
        while stay:
            time.sleep(0.1)
            instances = engine.status().instances
            is_ready = all(each.state == "ready" for each in instances)
            if is_ready and [each.pids for each in instances] != pids:
                pids = report(engine, "recovered")


if __name__ == "__main__":
    logging.basicConfig(format="%(relativeCreated)d ms: %(message)s")
    logging.getLogger("splitserve").setLevel(logging.INFO)
    try:
        drive(sys.argv[1], json.loads(sys.argv[2]), "--stay" in sys.argv)
    except SplitserveError as error:
        sys.exit(f"refused {type(error).__name__}: {error}")

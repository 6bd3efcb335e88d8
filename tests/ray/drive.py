"""A user's program with the Ray launcher: `python -m tests.ray.drive MODEL OPTIONS [--stay]`."""

import json
import logging
import sys
import time

import msgspec

from splitserve import SplitserveError
from tests.support.engine import Engine, random_prompt

PROMPTS = [random_prompt(length, 0) for length in (1, 16, 45, 130)]
TOKENS = 12


def drive(model, options, stay):
    with Engine(model, launcher="ray", dtype="float32", **options) as engine:
        tokens = engine.generate(PROMPTS, TOKENS, temperature=0)
        status = msgspec.to_builtins(engine.clean_status())
        print("outcome", json.dumps({"tokens": tokens, **status}), flush=True)
        while stay:
            time.sleep(0.1)


if __name__ == "__main__":
    logging.basicConfig(format="%(relativeCreated)d ms: %(message)s")
    logging.getLogger("splitserve").setLevel(logging.INFO)
    try:
        drive(sys.argv[1], json.loads(sys.argv[2]), "--stay" in sys.argv)
    except SplitserveError as error:
        sys.exit(f"refused {type(error).__name__}: {error}")

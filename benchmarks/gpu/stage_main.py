"""A stage's process: `python -m benchmarks.gpu.stage_main MODULE FOLDER SETTINGS`."""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from benchmarks.gpu.bench import Bench, SkippedError
from benchmarks.gpu.stage import Settings


def main(module: str, folder: str, settings: str) -> None:
    bench = Bench(Settings(**json.loads(settings)), Path(folder))
    try:
        importlib.import_module(module).run(bench)
        if not bench.progress.figures:
            raise LookupError("it has no such case")
        bench.end("passed")
    except SkippedError as error:
        bench.end("skipped", str(error))
    except Exception as error:
        traceback.print_exc()
        cause = str(error).strip().partition("\n")[0][:200]
        advice = "; see `make gpu-wheels`" if isinstance(error, ModuleNotFoundError) else ""
        bench.end("failed", f"{type(error).__name__}: {cause}{advice}")
    os._exit(0)  # tearing torch down takes seconds, and after a CUDA error may never end


if __name__ == "__main__":
    main(*sys.argv[1:])

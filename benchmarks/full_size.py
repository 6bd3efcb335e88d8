"""Serves a generated GPTQ checkpoint of a real model's shape, split between two instances.

Reports the time to load, the speed of one request, and each rank's peak resident memory when it
became ready. That counts mapped file pages, and whatever part of its KV pool it has touched.
"""

import argparse
import asyncio
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from benchmarks.deployed import between, deployed, run
from benchmarks.probe import Spread, cpu_name
from splitserve.config.parallel import Layout
from splitserve.errors import SplitserveError
from splitserve.models.families import FAMILIES
from splitserve.models.footprint import weight_bytes
from splitserve.models.loader.dummy import DummyStore
from splitserve.models.loader.files import read_json
from splitserve.models.loader.hf_config import CONFIG, read_config
from splitserve.models.ops import Weight
from splitserve.models.sharding import shard_of

_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 1 << 30


def generate(config: dict[str, Any], folder: Path) -> None:
    """Random words in the real format. The index comes last, and marks a whole checkpoint."""
    (folder / CONFIG).write_text(json.dumps(config))
    spec = read_config(folder).spec
    store, prefix = DummyStore(spec, "float16"), "".join(FAMILIES[spec.family].prefixes)
    files: dict[str, str] = {}
    shard: dict[str, Weight] = {}
    for left, name in zip(range(len(store.tensors))[::-1], store.tensors, strict=True):
        stored_name = name if name.startswith("lm_head") else prefix + name
        shard[stored_name] = store.read(name, (slice(None), slice(None)))
        if not left or sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            file = f"model-{len(set(files.values())) + 1:05}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            files |= dict.fromkeys(shard, file)
            shard = {}
    (folder / _INDEX).write_text(json.dumps({"weight_map": files}))


def peak_bytes(pid: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024


async def serve(folder: Path, args: argparse.Namespace) -> None:
    spec, layout = read_config(folder).spec, Layout(args.tp, args.pp)
    began = time.perf_counter()
    async with deployed(
        str(folder),
        mode="split",
        device="cpu",
        max_model_len=args.max_model_len,
        tensor_parallel_size=layout.tp,
        pipeline_parallel_size=layout.pp,
    ) as deployment:
        print(f"ready in {time.perf_counter() - began:.1f} s, at {layout}, on {cpu_name()}")
        for instance in deployment.status().instances:
            for rank, pid in enumerate(instance.pids):
                packed = weight_bytes(spec, "bfloat16", shard_of(spec, layout, rank)) / 1e9
                peak, limit = peak_bytes(pid) / 1e9, 1.3 * packed + 0.5
                print(
                    f"{instance.id} rank {rank}: {packed:.2f} GB of weights, peak {peak:.2f} GB, "
                    f"{'under' if peak < limit else 'OVER'} the limit of {limit:.2f} GB"
                )
        runs = [await run(deployment, args.prompt, args.output) for _ in range(args.rounds)]
    prefill = [args.prompt / between(each.submitted, each.first_token) for each in runs]
    decode = [(args.output - 1) / between(each.first_token, each.ended) for each in runs]
    print(f"prefill of {args.prompt} tokens: {Spread.of(prefill):.1f} tokens/s")
    print(f"decode of {args.output} tokens: {Spread.of(decode):.2f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.full_size", description=__doc__)
    parser.add_argument("config", type=Path, help="a model's config.json")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoint for the next run")
    parser.add_argument("--act-order", action="store_true")
    parser.add_argument("--max-model-len", type=int, default=10000)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--output", type=int, default=32, help="tokens in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.prompt, args.output - 1, args.rounds) < 1:
        parser.error("--prompt and --rounds must be at least 1, and --output at least 2")

    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": args.act_order}
    try:
        with tempfile.TemporaryDirectory() as temporary:
            folder = args.folder or Path(temporary)
            config = read_json(args.config) | {"quantization_config": settings}
            folder.mkdir(parents=True, exist_ok=True)
            is_ours = (folder / CONFIG).exists() and read_json(folder / CONFIG) == config
            if not is_ours and any(folder.iterdir()):
                parser.error(f"{folder} holds something else; give an empty --folder")
            if not (folder / _INDEX).exists():
                generate(config, folder)
            asyncio.run(serve(folder, args))
    except (SplitserveError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

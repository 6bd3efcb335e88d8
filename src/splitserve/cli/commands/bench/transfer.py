"""Measure a KV transport, on this machine or from an initiator to a target."""

import argparse
import contextlib
import dataclasses
import logging
import os
import re
import secrets
import signal
import sys
from typing import TYPE_CHECKING

from splitserve.cli import signals
from splitserve.cli.arguments import flags
from splitserve.cli.output.printing import json_line
from splitserve.config.engine import EngineConfig
from splitserve.config.network import (
    LIBRARIES,
    Address,
    Network,
    parse_host_and_port,
    parse_port_range,
)
from splitserve.errors import ConfigError
from splitserve.runtime.rpc.token_file import shared_token

if TYPE_CHECKING:
    from splitserve.worker.kv.transport_bench import BenchEndpoint

logger = logging.getLogger("splitserve")

_ENGINE_OPTIONS = (
    "transport", "transfer_protocol", "transfer_device", "mooncake_etcd", "device", "node_ip",
    "port_range", "trust_network",
)  # fmt: skip
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags]"
    side = parser.add_mutually_exclusive_group()
    side.add_argument(
        "--listen", metavar="HOST:PORT", help="be the target, until Ctrl-C; port 0 takes a free one"
    )
    side.add_argument(
        "--target", metavar="HOST:PORT", help="read from that target; by default from a local one"
    )
    parser.add_argument(
        "--piece-sizes",
        type=_counts,
        default="4K,64K,2M",
        metavar="N,N",
        help="bytes in a contiguous piece (default: %(default)s)",
    )
    parser.add_argument(
        "--batch-sizes",
        type=_counts,
        default="1,8,64",
        metavar="N,N",
        help="scattered pieces in a transfer (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds",
        type=flags.seconds,
        default=0.5,
        metavar="X",
        help="time for each pair of sizes (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags.add_options(parser, _ENGINE_OPTIONS)


def run(arguments: argparse.Namespace) -> None:
    config = EngineConfig("none", **flags.given_options(arguments, _ENGINE_OPTIONS))
    is_local = not (arguments.listen or arguments.target)
    if config.transport == "auto":
        config = dataclasses.replace(config, transport="shm" if is_local else "tcp")
    if config.transport == "cuda-ipc" and config.device != "cuda":
        raise ConfigError("--transport cuda-ipc needs GPUs, and --device cuda")

    from splitserve.bench.local_target import local_target
    from splitserve.runtime.resources.gpus import check_gpus
    from splitserve.transport.transfer_engines.requirements import check_library, exposure

    if config.device == "cuda":
        check_gpus(config, config.layout("both"))
    if config.transport in LIBRARIES:
        check_library(config.transport, config.transfer_engine())
        logger.warning("%s", exposure(config.transport))
    if arguments.listen:
        _be_target(config, arguments.listen)
    elif arguments.target:
        target = Address(*parse_host_and_port(arguments.target, "--target", "tcp"))
        host = config.node_ip or _address_that_reaches(target)
        _measure(_end(config, host, shared_token()), target, arguments)
    else:
        end = _end(config, config.node_ip or "127.0.0.1", secrets.token_hex(32))
        with local_target(end) as target:
            _measure(end, target, arguments)
    signals.leave(0)  # a library's own threads can hold up Python's shutdown


def _end(config: EngineConfig, host: str, token: str) -> "BenchEndpoint":
    from splitserve.worker.kv.transport_bench import BenchEndpoint

    ports, trust = parse_port_range(config.port_range), config.trust_network
    network = Network(
        token=token,
        host=host,
        port_range=ports,
        transfer_engine=config.transfer_engine(),
        trust_network=trust,
    )
    return BenchEndpoint(config.transport, config.device, network)


def _address_that_reaches(target: Address) -> str:
    import asyncio

    from splitserve.runtime.discovery.base import JoinUrl
    from splitserve.runtime.discovery.reach import address_that_reaches
    from splitserve.transport.net.sockets import blaming

    with blaming(f"can't reach the target at {target}"):
        return asyncio.run(address_that_reaches(JoinUrl("tcp", target, "")))


def _be_target(config: EngineConfig, text: str) -> None:
    from splitserve.transport.net.sockets import address_of, listen_tcp
    from splitserve.worker.kv.transport_bench import serve_pools

    signals.exit_at_once(0)
    host, port = parse_host_and_port(text, "--listen", "tcp", lowest_port=0)
    if host in ("0.0.0.0", "::") and not config.node_ip:
        raise ConfigError(f"--listen {text} needs --node-ip, the address that initiators reach")
    end = _end(config, config.node_ip or host, shared_token())
    try:
        listener = listen_tcp(Network(token="", host=host, port_range=(port, port)))
    except ConfigError:
        raise ConfigError(
            f"can't listen on {text}; give an address of this machine, and a port that is free"
        ) from None
    print(f"the target is listening on {address_of(listener)}", flush=True)
    with contextlib.closing(serve_pools(end, listener)):
        signal.pause()


def _measure(end: "BenchEndpoint", target: Address, arguments: argparse.Namespace) -> None:
    from splitserve.worker.kv.transport_bench import MAX_POOL_BYTES, TransferTiming, sweep

    batches = arguments.batch_sizes
    if max(batches) > 1 << 16 or 2 * max(arguments.piece_sizes) * max(batches) > MAX_POOL_BYTES:
        raise ConfigError(
            f"a batch is at most 65,536 pieces and {MAX_POOL_BYTES >> 21} MiB; lower "
            "--piece-sizes or --batch-sizes"
        )
    # Libraries log to standard output.
    with open(os.dup(sys.stdout.fileno()), "w", buffering=1) as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        samples: list[TransferTiming] = []
        for piece_bytes in arguments.piece_sizes:
            for sample in sweep(end, target, piece_bytes, batches, arguments.seconds):
                if not (arguments.json or samples):
                    titles = ("piece bytes", "batch", "GB/s", "p50 ms", "p90 ms", "p99 ms")
                    print(*(f"{title:>11}" for title in titles), file=output)
                samples.append(sample)
                if not arguments.json:
                    figures = (sample.gb_per_s, *(1e3 * each for each in sample.latency_s.values()))
                    sizes = f"{piece_bytes:11,} {sample.batch:11,}"
                    print(sizes, *(f"{figure:11.3f}" for figure in figures), file=output)
        report = {"transport": end.transport, "verified": True, "results": samples}
        summary = f"every byte that {end.transport} moved was checked"
        output.write(json_line(report).decode() if arguments.json else summary + "\n")


def _counts(text: str) -> list[int]:
    words = [
        re.fullmatch(r"\s*([1-9][0-9]{0,9})([km]?)(i?b)?\s*", w) for w in text.lower().split(",")
    ]
    if not all(words):
        raise argparse.ArgumentTypeError(f"is a list such as 16,4K,2M, not {text!r}")
    return [int(word[1]) * _UNITS[word[2]] for word in words if word]

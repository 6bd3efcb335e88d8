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
from splitserve.config.network import LIBRARIES, Address, Network, parse_host_and_port
from splitserve.errors import ConfigError
from splitserve.runtime.discovery.base import JoinUrl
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
    group = flags.FlagGroup(parser)
    side = group.at_most_one()
    side.add("--listen HOST:PORT", "be the target, until Ctrl-C; port 0 takes a free one")
    side.add("--target HOST:PORT", "read from that target; by default from a local one")
    group.add("--piece-sizes N,N", "bytes in a contiguous piece", _counts, "4K,64K,2M")
    group.add("--batch-sizes N,N", "scattered pieces in a transfer", _counts, "1,8,64")
    group.add("--seconds X", "time for each pair of sizes", flags.seconds, 0.5)
    group.add("--json", "print one JSON object")
    group.add_options(_ENGINE_OPTIONS)


def run(arguments: argparse.Namespace) -> None:
    config = EngineConfig("none", **flags.given(arguments, _ENGINE_OPTIONS))
    is_local = not (arguments.listen or arguments.target)
    if config.transport == "auto":
        config = dataclasses.replace(config, transport="shm" if is_local else "tcp")
    if config.transport == "cuda-ipc" and config.device != "cuda":
        raise ConfigError("--transport cuda-ipc needs GPUs, and --device cuda")

    from splitserve.bench.local_target import local_target
    from splitserve.doctor.addresses import route_to
    from splitserve.runtime.resources.gpus import check_gpus
    from splitserve.transport.net.sockets import blaming
    from splitserve.transport.transfer_engines.requirements import check_library, exposure

    if config.device == "cuda":
        check_gpus(config, config.layout("both"))
    if config.transport in LIBRARIES:
        check_library(config.transport, config.transfer_engine())
        logger.warning("%s", exposure(config.transport))
    if arguments.listen:
        _serve_as_target(config, arguments.listen)
    elif arguments.target:
        target = Address(*parse_host_and_port(arguments.target, "--target", "tcp"))
        with blaming(f"can't reach the target at {target}"):
            host = config.node_ip or route_to(JoinUrl("tcp", target, ""))
        _measure(_endpoint(config, host, shared_token()), target, arguments)
    else:
        endpoint = _endpoint(config, config.node_ip or "127.0.0.1", secrets.token_hex(32))
        with local_target(endpoint) as target:
            _measure(endpoint, target, arguments)
    signals.leave(0)  # a library's own threads can hold up Python's shutdown


def _endpoint(config: EngineConfig, host: str, token: str) -> "BenchEndpoint":
    from splitserve.runtime.launchers.choice import worker_network
    from splitserve.worker.kv.transport_bench import BenchEndpoint

    # As --node-ip, so that VLLM_HOST_IP does not override an address that was typed.
    network = worker_network(dataclasses.replace(config, node_ip=host), token, host)
    return BenchEndpoint(config.transport, config.device, network)


def _serve_as_target(config: EngineConfig, text: str) -> None:
    from splitserve.transport.net.sockets import address_of, listen_tcp
    from splitserve.worker.kv.transport_bench import serve_pools

    signals.exit_at_once(0)
    host, port = parse_host_and_port(text, "--listen", "tcp", lowest_port=0)
    if host in ("0.0.0.0", "::") and not config.node_ip:
        raise ConfigError(f"--listen {text} needs --node-ip, the address that initiators reach")
    endpoint = _endpoint(config, config.node_ip or host, shared_token())
    try:
        listener = listen_tcp(Network(token="", host=host, port_range=(port, port)))
    except ConfigError:
        raise ConfigError(
            f"can't listen on {text}; give an address of this machine, and a port that is free"
        ) from None
    print(f"the target is listening on {address_of(listener)}", flush=True)
    with contextlib.closing(serve_pools(endpoint, listener)):
        signal.pause()


def _measure(endpoint: "BenchEndpoint", target: Address, arguments: argparse.Namespace) -> None:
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
            for sample in sweep(endpoint, target, piece_bytes, batches, arguments.seconds):
                if not (arguments.json or samples):
                    titles = ("piece bytes", "batch", "GB/s", "p50 ms", "p90 ms", "p99 ms")
                    print(*(f"{title:>11}" for title in titles), file=output)
                samples.append(sample)
                if not arguments.json:
                    figures = (sample.gb_per_s, *(1e3 * each for each in sample.latency_s.values()))
                    sizes = f"{piece_bytes:11,} {sample.batch:11,}"
                    print(sizes, *(f"{figure:11.3f}" for figure in figures), file=output)
        report = {"transport": endpoint.transport, "verified": True, "results": samples}
        summary = f"every byte that {endpoint.transport} moved was checked"
        output.write(json_line(report).decode() if arguments.json else summary + "\n")


def _counts(text: str) -> list[int]:
    words = [
        re.fullmatch(r"\s*([1-9][0-9]{0,9})([km]?)(i?b)?\s*", w) for w in text.lower().split(",")
    ]
    if not all(words):
        raise argparse.ArgumentTypeError(f"is a list such as 16,4K,2M, not {text!r}")
    return [int(word[1]) * _UNITS[word[2]] for word in words if word]

"""Check this machine and, given addresses, a deployment. Each failure comes with its fix."""

import argparse
import os
import shutil
import sys
import textwrap
from collections import Counter

import splitserve
from splitserve.cli import signals
from splitserve.cli.arguments import api_keys, etcd_flags, flags
from splitserve.cli.output.printing import print_json, print_text
from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address, parse_host_and_port
from splitserve.doctor.results import CheckResult, count
from splitserve.errors import ConfigError
from splitserve.runtime.discovery.base import JoinUrl

_ENGINE_OPTIONS = (
    "device", "backend", "launcher", "transport", "transfer_protocol", "transfer_device",
    "mooncake_etcd", "node_ip", "port_range", "max_num_seqs", "max_waiting_requests",
    "trust_network", "kv_store_dir", "kv_store_disk", "kv_store_mooncake", "kv_store_mooncake_ram",
)  # fmt: skip
_LONGEST_TIMEOUT_S = 3600
_NAME_COLUMNS = 18
_COLOURS = {"ok": 32, "warn": 33, "fail": 31, "skip": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags]"
    group = flags.FlagGroup(parser)
    group.add("--url URL", "the root of a server or router, to check as its client")
    group.add(
        "--join URL",
        "a router's http://HOST:PORT, or etcd://HOST:PORT, to check as a joining instance",
    )
    group.add("--target HOST:PORT", "read KV from the `splitserve bench transfer --listen` there")
    group.add("--api-key KEY", f"the server's key; {api_keys.BY_DEFAULT}")
    group.add(
        "--timeout X", "seconds to wait for a server, an instance or a target", flags.seconds, 5.0
    )
    group.add("--json", "print one JSON object")
    etcd_flags.add_arguments(parser)
    group.add_options(_ENGINE_OPTIONS)


def run(arguments: argparse.Namespace) -> None:
    from splitserve.doctor.checklist import run_checklist

    if not 0 < arguments.timeout <= _LONGEST_TIMEOUT_S:
        raise ConfigError(f"--timeout is above 0, and at most {_LONGEST_TIMEOUT_S} seconds")
    join, target = _url(arguments.join, "--join", ("http", "https", "etcd")), arguments.target
    checklist = run_checklist(
        EngineConfig("none", **flags.given(arguments, _ENGINE_OPTIONS)),
        url=_url(arguments.url, "--url", ("http", "https")),
        join=etcd_flags.with_access(join, arguments),
        target=None if target is None else Address(*parse_host_and_port(target, "--target", "tcp")),
        timeout_s=arguments.timeout,
        api_key=_api_key(arguments.api_key),
    )
    results = []
    for result in checklist:
        results.append(result)
        if not arguments.json:
            print_text(_row(result))
    counts = Counter(result.status for result in results)
    if arguments.json:
        print_json({"ok": not counts["fail"], "version": splitserve.__version__, "checks": results})
    else:
        print(f"\n{count(counts['fail'], 'failure')}, {count(counts['warn'], 'warning')}")
    signals.leave(1 if counts["fail"] else 0)


def _url(text: str | None, flag: str, schemes: tuple[str, ...]) -> JoinUrl | None:
    if text is None:
        return None
    # Neither is shown, since either may be a secret.
    if "@" in text or "?" in text:
        own_fix = "give a key with --api-key" + (", or --etcd-user" if "etcd" in schemes else "")
        raise ConfigError(f"{flag} takes no user, password or query; {own_fix}")
    try:
        return JoinUrl.parse(text, schemes)
    except ConfigError as error:
        raise ConfigError(str(error).replace("--join", flag, 1)) from None


def _api_key(flag: str | None) -> str | None:
    key = api_keys.client_key(flag) or ""
    if "\n" in key or "\r" in key:
        raise ConfigError("the API key has a line break in it; give it as one line")
    return key or None


def _row(result: CheckResult) -> str:
    """Only a terminal gets colours and wrapped lines. A fix stays whole, to be copied."""
    status, detail = f"{result.status:4}", result.detail
    margin = "\n" + " " * (len(status) + _NAME_COLUMNS + 4)
    if sys.stdout.isatty():
        width = max(40, shutil.get_terminal_size().columns - len(margin))
        detail = margin.join(textwrap.wrap(detail, width, break_on_hyphens=False))
        if not os.environ.get("NO_COLOR"):
            status = f"\x1b[{_COLOURS[result.status]}m{status}\x1b[0m"
    row = f"{status}  {result.name:{_NAME_COLUMNS}}  {detail}"
    return f"{row}{margin}fix: {result.fix}" if result.fix else row

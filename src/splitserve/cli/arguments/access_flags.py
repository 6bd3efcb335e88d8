"""The flags that say who may reach an HTTP port."""

import argparse
import contextlib
import json
import re

from splitserve.cli.arguments import api_keys
from splitserve.cli.arguments.flags import FlagGroup
from splitserve.server.config import Allowed


def add_api_key(group: FlagGroup) -> None:
    group.add(
        "--api-key KEY...",
        "bearer tokens, one of which clients must send; each has its own prefix cache and "
        f"its fair share; {api_keys.BY_DEFAULT}, or none",
    )


def add_allowed(group: FlagGroup) -> None:
    for name, help in (
        ("hosts", "names that a loopback server answers to, besides localhost and addresses"),
        ("origins", "other origins whose pages may call it"),
    ):
        group.add(f"--allowed-{name} LIST", f"{help}; in JSON or with commas, or *", names, "")


def allowed(arguments: argparse.Namespace, own_host: str) -> Allowed:
    return Allowed(
        origins=tuple(origin.rstrip("/").lower() for origin in arguments.allowed_origins),
        # Ports are ignored, since a forwarded port differs from the one we listen on.
        hosts=tuple(re.sub(r"\.?(:\d+)?$", "", host.lower()) for host in arguments.allowed_hosts),
        own_host=own_host,
    )


def names(text: str) -> tuple[str, ...]:
    if not text.lstrip().startswith("["):
        return tuple(text.replace(",", " ").split())
    with contextlib.suppress(ValueError, RecursionError):
        if all(isinstance(name, str) for name in json.loads(text)):
            return tuple(json.loads(text))
    raise argparse.ArgumentTypeError(f'takes a,b or a JSON list such as ["a"], not {text!r}')

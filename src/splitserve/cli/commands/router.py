"""Serve HTTP with no instance of its own: instances join it, or it finds them in etcd."""

import argparse
from functools import partial

from splitserve.cli.arguments import etcd_flags, flags, kv_role_flags
from splitserve.cli.commands import serve
from splitserve.config.network import required_cluster_token
from splitserve.runtime.discovery.base import JoinUrl


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cluster = flags.FlagGroup(parser, "cluster")
    cluster.add(
        "--join URL",
        "etcd://HOST:PORT, to share instances with other routers; list several members with commas",
    )
    flags.add_join_timeout(cluster)
    etcd_flags.add_arguments(parser)
    serve.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    flags.refuse_instance_counts(arguments)
    kv_role_flags.refuse_kv_role(arguments)
    etcd = JoinUrl.parse(arguments.join, ("etcd",)) if arguments.join is not None else None
    etcd = etcd_flags.with_access(etcd, arguments)
    token = required_cluster_token()

    from splitserve.runtime.router.standalone import StandaloneRouter

    router = partial(
        StandaloneRouter, token=token, etcd=etcd, join_timeout_s=arguments.join_timeout
    )
    serve.run(arguments, router)

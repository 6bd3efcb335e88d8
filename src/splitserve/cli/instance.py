"""Run one instance, and join it to a router or to etcd."""

import argparse
import signal

from splitserve.cli import flags, signals
from splitserve.runtime.discovery.base import JoinUrl
from splitserve.spec.network import required_cluster_token


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --role ROLE --join URL [flags]"
    cluster = parser.add_argument_group("cluster")
    cluster.add_argument(
        "--role",
        choices=("prefill", "decode", "both"),
        default="both",
        help="its job while the other role has instances; a router in auto mode may give one to "
        "both (default: %(default)s)",
    )
    cluster.add_argument(
        "--join",
        metavar="URL",
        required=True,
        help="the router's http://HOST:PORT, or etcd://HOST:PORT",
    )
    flags.add_join_timeout(cluster)
    cluster.add_argument(
        "--drain-timeout",
        type=flags.seconds,
        default=20.0,
        metavar="X",
        help="seconds that streams may run on after SIGTERM, before they move to other instances "
        "(default: %(default)s)",
    )
    flags.add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    signals.exit_at_once(0)
    flags.refuse_instance_counts(arguments)
    flags.refuse_other_roles_flags(arguments)
    config = flags.engine_config(arguments)
    url, token = JoinUrl.parse(arguments.join), required_cluster_token()

    import asyncio

    import uvloop

    from splitserve.models.source import find_configured_model
    from splitserve.runtime.joiner import Joiner

    model = find_configured_model(config)

    async def run_until_signalled() -> None:
        joiner = Joiner(
            config,
            model,
            role=arguments.role,
            url=url,
            token=token,
            join_timeout_s=arguments.join_timeout,
        )
        loop = asyncio.get_running_loop()
        signalled: asyncio.Future[int] = loop.create_future()
        signals.on_first_signal(lambda got: loop.call_soon_threadsafe(signalled.set_result, got))
        running = asyncio.create_task(joiner.run())
        try:
            await asyncio.wait((running, signalled), return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()
            else:
                is_in_a_hurry = signalled.result() == signal.SIGINT
                await joiner.drain(0 if is_in_a_hurry else arguments.drain_timeout)
        finally:
            running.cancel()
            await asyncio.wait([running])
            await joiner.close()
            signals.exit_at_once()

    # Not `uvloop.run`, whose ending would wait for a look-up of a name that does not resolve.
    uvloop.new_event_loop().run_until_complete(run_until_signalled())
    signals.leave(0)

"""Load any OpenAI-compatible server, and report its latency, throughput and attainment."""

import argparse
import gc
import logging
import math
import resource
import secrets

from splitserve.bench.workloads.requests import MAX_TOKENS
from splitserve.cli import signals
from splitserve.cli.arguments import api_keys, flags, workload_flags
from splitserve.cli.arguments.flags import positive_number, whole_number
from splitserve.config.engine import EngineConfig
from splitserve.config.slo import SLOConfig
from splitserve.errors import ConfigError
from splitserve.frontend.progress import progress_bar

logger = logging.getLogger("splitserve")

_ENGINE_OPTIONS = ("ttft_slo", "tpot_slo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --url URL [flags]"
    _add_server_arguments(parser)
    workload_flags.add_workload_arguments(parser, preset_requests=100)
    prompts = parser.add_argument_group("prompts")
    prompts.add_argument(
        "--seed",
        type=whole_number(0, 2**63),
        metavar="N",
        help="picks the prompts' contents; by default new ones, which no cache holds",
    )
    prompts.add_argument(
        "--tokenizer", metavar="NAME", help="counts the tokens of a ShareGPT trace's texts"
    )
    flags.add_options(parser, _ENGINE_OPTIONS)
    _add_search_arguments(parser)


def _add_server_arguments(parser: argparse.ArgumentParser) -> None:
    server = parser.add_argument_group("server")
    server.add_argument("--url", required=True, metavar="URL", help="the server's root")
    server.add_argument(
        "--model", metavar="NAME", help="the model to ask for; by default the first of /v1/models"
    )
    server.add_argument(
        "--api-key", metavar="KEY", help=f"bearer token; {api_keys.BY_DEFAULT}, or none"
    )
    server.add_argument(
        "--max-model-len",
        type=whole_number(2, 2 * MAX_TOKENS),
        metavar="N",
        help="the length limit; by default that of /v1/models, or none",
    )
    server.add_argument(
        "--prompt-format",
        choices=("ids", "text", "chat"),
        metavar="NAME",
        help="ids, text or chat; by default the first that the server accepts",
    )
    server.add_argument(
        "--timeout",
        type=positive_number,
        default=120.0,
        metavar="X",
        help="a request fails after this many seconds without a token (default: 120)",
    )


def _add_search_arguments(parser: argparse.ArgumentParser) -> None:
    search = parser.add_argument_group("goodput")
    search.add_argument(
        "--goodput",
        action="store_true",
        help="search, starting from --rate, for the highest rate with 90%% attainment",
    )
    search.add_argument(
        "--tolerance",
        type=positive_number,
        default=0.1,
        metavar="X",
        help="how close the rates that pass and miss must come (default: %(default)s)",
    )
    search.add_argument(
        "--repeats",
        type=whole_number(1, 100),
        default=2,
        metavar="N",
        help="runs at each of those two rates (default: %(default)s)",
    )
    search.add_argument(
        "--max-runs",
        type=whole_number(1, 1000),
        default=12,
        metavar="N",
        help="most runs in a search (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    import uvloop

    from splitserve.bench.load.http import Endpoint, printable
    from splitserve.bench.load.target import find_target
    from splitserve.cli.commands.bench.runs import BenchRunner

    if arguments.goodput and arguments.rate == math.inf:
        raise ConfigError("--goodput starts from a finite --rate")
    endpoint = Endpoint.parse(arguments.url, api_keys.client_key(arguments.api_key))
    config = EngineConfig("none", **flags.given_options(arguments, _ENGINE_OPTIONS))
    objectives = SLOConfig(config.ttft_slo, config.tpot_slo)
    workload = workload_flags.load_workload(arguments)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # a socket a request

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        with progress_bar("trying the server", None):
            target = runner.run(
                find_target(
                    endpoint,
                    model=arguments.model,
                    prompt_format=arguments.prompt_format,
                    timeout_s=arguments.timeout,
                )
            )
        workload = workload_flags.fit_workload(
            workload,
            arguments,
            arguments.max_model_len or target.max_length,
            apply_rate=not arguments.goodput,
        )
        model = printable(target.model)
        logger.info(
            "measuring %s at %s, with prompts as %s", model, endpoint.url, target.prompt_format
        )
        gc.freeze()  # a full collection over a long trace would stall the client
        seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
        bench = BenchRunner(runner, target, workload, objectives, seed)
        signals.on_first_signal(bench.interrupt)
        report, goodput = bench.search(arguments) if arguments.goodput else (bench.run(), None)
    bench.print_report(report, goodput, as_json=arguments.json)
    if arguments.plot is not None:
        from splitserve.cli.output import plots

        reports = [trial.report for trial in goodput.trials] if goodput else [report]
        runs = {endpoint.url: reports}
        title = f"{model} on {workload.name}"
        plots.plot_attainment(arguments.plot, runs, at_scale={endpoint.url: report}, title=title)
    if bench.signal_number is not None:
        signals.interrupt(bench.signal_number)

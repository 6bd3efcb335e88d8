"""Measure what steps, hand-offs and the front end cost here, for `simulate` and `plan`."""

import argparse
import logging
import sys
from typing import TYPE_CHECKING

import msgspec

from splitserve.cli import signals
from splitserve.cli.arguments import flags
from splitserve.cli.output.printing import print_text
from splitserve.config.engine import EngineConfig
from splitserve.errors import ConfigError
from splitserve.protocol.step_log import STEP_LOG_VARIABLE

if TYPE_CHECKING:
    from splitserve.models.spec import ModelSource
    from splitserve.planning.costs.profile_file import Profile

_DURATION_S = 50.0
_LONGEST_S = 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --output FILE [flags]"
    group = flags.FlagGroup(parser)
    group.add("--output FILE", "where to save the profile", required=True)
    group.add(
        "--duration X",
        f"seconds to measure for, once the model is loaded (default: {_DURATION_S:g})",
        flags.seconds,
    )
    group.add(
        "--from-steps FOLDER",
        f"measure nothing, and fit to the steps of a run with {STEP_LOG_VARIABLE}=FOLDER",
    )
    group.add(
        "--base-profile FILE",
        "with --from-steps: the profile that supplies the front end's costs and the links",
    )
    group.add("--json", "print the profile, not a summary")
    flags.add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from splitserve.cli.output.profile_summary import summary
    from splitserve.planning.costs.profile_file import check_writable, save_profile

    config = flags.engine_config(arguments)
    is_fitting = arguments.from_steps is not None
    if arguments.base_profile is not None and not is_fitting:
        raise ConfigError("--base-profile needs --from-steps")
    if arguments.duration is not None and is_fitting:
        raise ConfigError("--from-steps measures nothing, so it takes no --duration")
    if arguments.duration is not None and not 0 < arguments.duration <= _LONGEST_S:
        raise ConfigError(f"--duration must be above 0 and at most {_LONGEST_S:g}")
    check_writable(arguments.output)

    from splitserve.models.loader.source import find_configured_model

    model = find_configured_model(config)
    if is_fitting:
        profile = _fit(config, model, arguments.from_steps, arguments.base_profile)
    else:
        profile = _measure(config, model, arguments.duration or _DURATION_S)
    save_profile(profile, arguments.output)
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.encode(profile) + b"\n")
        sys.stdout.buffer.flush()
    else:
        print_text(f"{summary(profile, model)}\n\nsaved in {arguments.output}")


def _fit(config: EngineConfig, model: "ModelSource", folder: str, base: str | None) -> "Profile":
    from splitserve.planning.costs.loading import read_profile, served_dtype
    from splitserve.planning.costs.profile_file import check_subject
    from splitserve.planning.profiler.step_logs import fit_to_logs, read_logs

    logs = read_logs(folder)
    for header, _ in logs:
        dtype = served_dtype(config, model, header.device)
        check_subject(header.subject, model, dtype, f"a log in {folder}")
    profile = None if base is None else read_profile(base, config, model)
    return fit_to_logs(logs, profile, model.spec)


def _measure(config: EngineConfig, model: "ModelSource", duration_s: float) -> "Profile":
    import asyncio

    import uvloop

    from splitserve.frontend.progress import progress_bar
    from splitserve.planning.profiler.session import measure

    logging.getLogger("splitserve").setLevel(logging.ERROR)  # a dozen ranks would each report

    async def measure_until_signalled() -> "Profile":
        shown, received = 0.0, []

        def on_progress(done: float, note: str) -> None:
            nonlocal shown
            advance(100 * done - shown, note)
            shown = 100 * done

        def stop(number: int) -> None:
            received.append(number)
            task.get_loop().call_soon_threadsafe(task.cancel)

        task = asyncio.create_task(measure(config, model, duration_s, on_progress))
        signals.on_first_signal(stop)
        try:
            return await task
        except asyncio.CancelledError:
            signals.interrupt(received[0])
        finally:
            signals.exit_at_once()

    with progress_bar("measuring", 100) as advance:
        return uvloop.run(measure_until_signalled())

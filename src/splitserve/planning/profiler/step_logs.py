"""Reading the logs of a live run's steps, and fitting a profile to them."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError
from splitserve.models.spec import ModelSpec
from splitserve.planning.costs.base import HostCosts
from splitserve.planning.costs.fitting import TimedStep, fit_and_check, fit_line
from splitserve.planning.costs.profile_file import Profile, timestamp
from splitserve.planning.costs.roofline import ASSUMED_HOST
from splitserve.planning.costs.work import stage_work
from splitserve.planning.profiler.machine import this_machine
from splitserve.protocol import step_log
from splitserve.protocol.step_log import LoggedStep, StepLogHeader

_FEWEST_STEPS = 20
_MOST_LOGS = 4096
_MOST_STEPS_FITTED = 200_000  # for each curve
_HELD_OUT_EVERY = 5
_SHORTEST_STEP_S, _LONGEST_STEP_S = 1e-7, 3600
_LARGEST_COUNT = 1 << 20
# Past this many times the usual, a gap was a wait for work.
_IDLE_GAP = 10


class ParsedStepLog(NamedTuple):
    header: StepLogHeader
    steps: list[LoggedStep]


class _Versioned(msgspec.Struct):
    format: str
    version: int


def read_logs(folder: str | Path) -> list[ParsedStepLog]:
    try:
        names = sorted(os.listdir(place := Path(folder).expanduser()))
    except OSError as error:
        raise ConfigError(f"can't read the folder {folder}: {error.strerror}") from None
    paths = [place / name for name in names if name.endswith(step_log.STEP_LOG_SUFFIX)]
    if not paths:
        raise ConfigError(
            f"{folder} holds no step log; set {step_log.STEP_LOG_VARIABLE} to it while you serve"
        )
    if len(paths) > _MOST_LOGS:
        raise ConfigError(f"{folder} is over the limit of {_MOST_LOGS:,} step logs")
    return [_read_log(path) for path in paths]


def fit_to_logs(
    logs: Sequence[ParsedStepLog], base: Profile | None, model: ModelSpec | None = None
) -> Profile:
    """The others supply what a step log can't tell: the front end's costs, links, and windows."""
    try:  # read back, so that no profile is saved that would not load
        return msgspec.json.decode(msgspec.json.encode(_fit(logs, base, model)), type=Profile)
    except ConfigError:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"the logs give costs that no profile can hold: {error}") from None


def _fit(logs: Sequence[ParsedStepLog], base: Profile | None, model: ModelSpec | None) -> Profile:
    header = logs[0].header
    samples: dict[tuple[int, int], list[TimedStep]] = defaultdict(list)
    for log in logs:
        if log.header.layout.pp > 1:
            raise ConfigError(
                f"{log.header.instance} ran as a pipeline, and its log times only the first stage; "
                "fit to a run with no pipeline parallelism"
            )
        if log.header.layout.dp > 1 or log.header.layout.expert_parallel:
            raise ConfigError(
                f"{log.header.instance} ran at {log.header.layout}, whose costs follow from those "
                "of tensor parallelism; fit to a run with as many ranks and only that"
            )
        if log.header.backend != header.backend:
            raise ConfigError(f"the logs mix two back ends: {header.backend}, {log.header.backend}")
        for step in log.steps:
            samples[log.header.layout.tp, step.threads].append(TimedStep(step.shape, step.seconds))
    fits = []
    for (tp, threads), every in sorted(samples.items()):
        if len(every) >= _FEWEST_STEPS:
            some = every[:: -(-len(every) // _MOST_STEPS_FITTED)]
            seen = [sample for index, sample in enumerate(some) if index % _HELD_OUT_EVERY]
            unseen, has_experts = some[::_HELD_OUT_EVERY], "experts" in header.subject.sizes
            windows = stage_work(model, Layout(tp))[0].windows if model else ()
            fits.append(
                fit_and_check(tp, threads, seen, unseen, has_experts=has_experts, windows=windows)
            )
    if not fits:
        raise ConfigError(f"the logs hold too few steps; a fit needs {_FEWEST_STEPS} of one layout")
    hardware = base.hardware if base else this_machine(header.device)
    notes = ["it holds for traffic and layouts like that run's, whose contention it includes"]
    if base is None:
        notes.append(
            "the front end's costs and the links are assumed; --base-profile supplies them"
        )
    return Profile(
        method="step log",
        created=timestamp(),
        subject=header.subject,
        backend=header.backend,
        hardware=hardware,
        host=with_gaps_of(logs, base.host if base else ASSUMED_HOST),
        # What neighbours and the front end took is in the steps already.
        sharing=hardware.sharing(crowding=0.0, theft=0.0),
        curves=[curve for curve, _ in fits],
        collectives=base.collectives if base else None,
        errors=[error for _, error in fits],
        notes=notes,
    )


def with_gaps_of(logs: Sequence[ParsedStepLog], host: HostCosts) -> HostCosts:
    """`host`, with the scheduler's time fitted to the gaps between consecutive decode steps."""
    pairs = [
        (after.shape.streams, after.began - before.began - before.seconds)
        for log in logs
        for before, after in itertools.pairwise(log.steps)
        if 0 < before.shape.streams <= after.shape.streams
        and after.shape.stream_context > before.shape.stream_context
    ]
    if not pairs:
        return host
    streams, gaps_s = np.array(pairs).T
    was_busy = gaps_s <= _IDLE_GAP * max(np.median(gaps_s), 1e-4)
    step_s, chunk_s = fit_line(streams[was_busy], gaps_s[was_busy])
    return replace(host, step_s=step_s, chunk_s=chunk_s)


def _read_log(path: Path) -> ParsedStepLog:
    try:
        if not path.is_file() or path.stat().st_size > step_log.MAX_STEP_LOG_BYTES:
            raise ConfigError(
                f"{path} is not a file of at most {step_log.MAX_STEP_LOG_BYTES >> 20} MiB"
            )
        # What follows the last line end was cut short by the rank's death, or is being written.
        first, *lines = path.read_bytes().split(b"\n")[:-1] or [b""]
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None
    number, decoder, logged = 1, msgspec.json.Decoder(LoggedStep), []
    try:
        version = msgspec.json.decode(first, type=_Versioned).version
        if version > step_log.STEP_LOG_VERSION:
            raise ConfigError(f"{path} is a step log of version {version}; upgrade splitserve")
        header = msgspec.json.decode(first, type=StepLogHeader)
        if not all(0 < count <= _LARGEST_COUNT for count in (header.layout.tp, header.layout.pp)):
            raise msgspec.DecodeError("the layout is out of range")
        for line in lines:
            number += 1
            if line.strip():
                logged.append(_checked(decoder.decode(line)))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ConfigError(f"{path}, line {number}: not part of a step log: {error}") from None
    return ParsedStepLog(header, logged)


def _checked(step: LoggedStep) -> LoggedStep:
    counts_fit = min(step.shape) >= 0 and max(step.shape) < 1 << 53 and step.shape.tokens > 0
    threads_fit = 0 < step.threads <= _LARGEST_COUNT
    if not (counts_fit and threads_fit and _SHORTEST_STEP_S <= step.seconds < _LONGEST_STEP_S):
        raise msgspec.DecodeError("a figure is out of range")
    return step

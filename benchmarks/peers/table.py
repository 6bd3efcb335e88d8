"""The results as Markdown: each system's figures, then the ratios and their targets."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from benchmarks.peers.results import Results
from benchmarks.peers.systems import GOODPUT_ROWS, SYSTEMS, System
from benchmarks.probe import Spread
from splitserve.bench.goodput import GoodputTrial, estimate_goodput
from splitserve.bench.report import TARGET_ATTAINMENT

_AUTO_TARGET = 0.95  # of our better fixed mode's goodput
AGENT_TARGET = 2.5
# On a GGUF file, by figure: times the best system of each engine, and our own unquantised model.
_GGUF_TARGETS = {
    "streams": {"llama.cpp": 2.2, "openvino": 1.5},
    "one-stream": {"llama.cpp": 1.25, "openvino": 1.2},
    "prefill": {"llama.cpp": 2.5, "openvino": 1.2, "splitserve": 1.5},
}
_GGUF_BANDWIDTH = 0.9  # will do instead of the ratio to llama.cpp
_ONE_CLIENT = {"lone-ttft": "median TTFT with one client, ms", "reused": "tokens reused then, %"}


@dataclass(frozen=True)
class Figure:
    key: str
    label: str
    digits: int
    target: float  # times the best peer's
    is_time: bool = False  # so less is better
    # Reaching this share of the hardware's limit meets the target too.
    limit: str | None = None
    share: float = math.inf
    needs_both: bool = False  # the ratio and the share

    def reaches(self, ratio: float, target: float) -> bool:
        return ratio <= target if self.is_time else ratio >= target


@dataclass(frozen=True)
class Ratio:
    spread: Spread
    competitor: str


def markdown(results: Results) -> str:
    figures = [each for each in _figures(results) if _spreads(results, each)]
    has_gguf_targets = results.plan.gguf and not results.plan.has_sessions
    targets = _gguf_targets_table if has_gguf_targets else _targets_table
    tables = (_systems_table(results, figures), targets(results, figures)) if figures else ()
    parts = (_heading(results), *tables, _notes(results))
    return "\n\n".join(text for lines in parts if (text := "\n".join(lines)))


def _figures(results: Results) -> Sequence[Figure]:
    streams, digits = results.plan.streams[0], 1 if results.plan.gguf else 0
    # Times the best peer's; and for the last two, the share of the limit that will do instead.
    many, (one, of_bandwidth), (prefill, of_peak) = (
        (1.7, (1.25, 0.8), (1.5, 0.7))
        if results.plan.has_experts
        else (1.5, (1.2, 0.92), (1.1, 0.85))
    )
    return (
        Figure("chat", "`chat` goodput, requests/s", 2, 2.0),
        Figure("summary", "`summary` goodput, requests/s", 2, 2.0),
        Figure("agent", "`agent` goodput, requests/s", 2, AGENT_TARGET),
        Figure("streams", f"{streams} streams, tokens/s", digits, many),
        Figure(
            "one-stream",
            "one stream, tokens/s",
            digits,
            one,
            limit="read bandwidth",
            share=of_bandwidth,
            needs_both=results.plan.has_experts,
        ),
        Figure("prefill", "prefill, tokens/s", 0, prefill, limit="peak", share=of_peak),
        Figure("stall", "stall, ms", 0, 1 / 3, is_time=True),
        Figure("long-ttft", "long prompt's TTFT, ms", 0, 1.33, is_time=True),
    )


def _spreads(results: Results, figure: Figure) -> Mapping[str, Spread]:
    if figure.key in GOODPUT_ROWS:
        trials = results.trials.get(figure.key, {})
        return {name: _goodput(each) for name, each in trials.items() if each}
    return {name: Spread.of(each) for name, each in results.samples.get(figure.key, {}).items()}


def _goodput(trials: Sequence[GoodputTrial]) -> Spread:
    found = estimate_goodput(trials)
    return Spread(found.passed_at or 0.0, found.rate, found.missed_at or math.inf)


def _ratio(results: Results, figure: Figure, competes: Callable[[System], bool]) -> Ratio | None:
    """`auto` over the best of those systems."""
    spreads = _spreads(results, figure)
    competitors = {
        name: each for name, each in spreads.items() if name != "auto" and competes(SYSTEMS[name])
    }
    if "auto" not in spreads or not competitors:
        return None
    sign = -1 if figure.is_time else 1
    best = max(
        competitors, key=lambda name: (sign * competitors[name].median, competitors[name].high)
    )
    if figure.key not in GOODPUT_ROWS:
        samples = results.samples[figure.key]
        pairs = zip(samples["auto"], samples[best], strict=False)
        return Ratio(Spread.of([ours / theirs for ours, theirs in pairs]), best)
    ours, theirs = spreads["auto"], competitors[best]
    # A competitor whose search was cut short may be better than the best so far.
    low = ours.low / max(each.high for each in competitors.values())
    high = ours.high / theirs.low if theirs.low else math.inf
    return Ratio(Spread(low, ours.median / theirs.median if theirs.median else low, high), best)


def _cell(spread: Spread | None, digits: int) -> str:
    style = f",.{digits}f"
    if spread is None:
        return "not run"
    if spread.high == math.inf:
        return f"at least {spread.low:{style}}" if spread.low else "unknown"
    if not spread.median:
        return f"under {spread.high:{style}}"
    if not spread.low:
        return f"at most {spread.high:{style}}"
    return format(spread.median if spread.low == spread.high else spread, style)


def _verdict(figure: Figure, ratio: Ratio | None, target: float, share: Spread | None) -> str:
    if share and share.median >= figure.share and not figure.needs_both:
        return "met"
    if share and share.median < figure.share and figure.needs_both:
        return "missed"
    if ratio is None:
        return "not run"
    spread = ratio.spread
    ends = {figure.reaches(end, target) for end in (spread.low, spread.high)}
    if len(ends) == 2 and (spread.high == math.inf or not spread.low):
        return "unknown"
    verdict = "met" if figure.reaches(spread.median, target) else "missed"
    return verdict if len(ends) == 1 else f"{verdict}, within the spread"


def _heading(results: Results) -> Iterator[str]:
    plan = results.plan
    model = f"{plan.model} in {plan.gguf}" if plan.gguf else plan.model
    yield f"{model} on {results.cores} cores of {results.cpu}; our kernels use {results.isa}."
    yield "Medians, with quartiles; for goodput, the rates that passed and missed."
    for key, unit in (("read bandwidth", "GB/s"), ("peak", "GFLOP/s")):
        if probed := [value for each in results.samples.get(key, {}).values() for value in each]:
            yield f"Probed {key}: {_cell(Spread.of([value / 1e9 for value in probed]), 0)} {unit}."
    if not results.is_complete:
        yield "**This run did not finish.**"


def _systems_table(results: Results, figures: Sequence[Figure]) -> Iterator[str]:
    names = [name for name in results.plan.systems if name in results.started]
    yield from _header("figure", *names)
    for figure in figures:
        spreads = _spreads(results, figure)
        yield _line([figure.label, *(_cell(spreads.get(name), figure.digits) for name in names)])
        if figure.key in GOODPUT_ROWS:
            trials = results.trials[figure.key]
            tails = (tail_ttft(trials.get(name, ())) for name in names)
            yield _line(["p99 and worst TTFT at that goodput, s", *tails])
    for key, label in _ONE_CLIENT.items():
        if found := results.samples.get(key):
            yield _line([label, *(f"{found[n][0]:,.0f}" if n in found else "" for n in names)])


def tail_ttft(trials: Sequence[GoodputTrial]) -> str:
    """The worst of the runs that passed, at the highest rate that did. The others end early."""
    rate = estimate_goodput(trials).passed_at if trials else None
    reports = (each.report for each in trials if each.rate == rate)
    spreads = [each.ttft for each in reports if each.attainment >= TARGET_ATTAINMENT]
    if not spreads:
        return ""
    return f"{max(each.p99 for each in spreads):.1f} and {max(each.max for each in spreads):.1f}"


def _targets_table(results: Results, figures: Sequence[Figure]) -> Iterator[str]:
    yield from _header(
        *("figure", "`auto` / best peer", "share of the limit", "target", "result"),
        *("`auto` / better fixed mode", f"target of {_AUTO_TARGET}"),
    )
    for figure in figures:
        peer = _ratio(results, figure, lambda system: system.side == "peer")
        fixed = _ratio(results, figure, lambda system: system.side == "fixed")
        share = _share(results, figure)
        target = f"{'at most ' if figure.is_time else ''}{figure.target:.2f}"
        joiner = "and" if figure.needs_both else "or"
        yield _line(
            [
                figure.label.rpartition(",")[0],
                _ratio_cell(peer),
                f"{share:.0%} of {figure.limit}" if share else "",
                f"{target}, {joiner} {figure.share:.0%}" if figure.limit else target,
                _verdict(figure, peer, figure.target, share),
                _ratio_cell(fixed),
                _verdict(figure, fixed, _AUTO_TARGET, None) if figure.key in GOODPUT_ROWS else "",
            ]
        )


def _gguf_targets_table(results: Results, figures: Sequence[Figure]) -> Iterator[str]:
    yield from _header("figure", "`auto` / other", "share of the limit", "target", "result")
    for figure in figures:
        for engine, target in _GGUF_TARGETS.get(figure.key, {}).items():
            ratio = _ratio(results, figure, lambda s, e=engine: s.engine == e and s.side != "fixed")
            share = _share(results, figure) if engine == "llama.cpp" else None
            either = replace(figure, share=_GGUF_BANDWIDTH, needs_both=False)
            yield _line(
                [
                    figure.label.rpartition(",")[0],
                    _ratio_cell(ratio),
                    f"{share.median:.0%} of {figure.limit}" if share else "",
                    f"{target:.2f}, or {either.share:.0%}" if share else f"{target:.2f}",
                    _verdict(either, ratio, target, share),
                ]
            )


def _share(results: Results, figure: Figure) -> Spread | None:
    shares = results.samples.get(f"share of {figure.limit}", {}).get("auto")
    return Spread.of(shares) if shares else None


def _ratio_cell(ratio: Ratio | None) -> str:
    return f"{_cell(ratio.spread, 2)} against {ratio.competitor}" if ratio else "not run"


def _notes(results: Results) -> Iterator[str]:
    versions = {
        SYSTEMS[name].engine: started.version.get("version", "of an unknown version")
        for name, started in results.started.items()
        if SYSTEMS[name].side == "peer"
    }
    if versions:
        yield f"- Peers: {'; '.join(f'{engine} {text}' for engine, text in versions.items())}."
    if results.plan.time_scale != 1:
        yield f"- Objectives are {results.plan.time_scale:g} times the usual."
    for row in results.out_of_time:
        yield f"- The search for `{row}` goodput ran out of time, so some rates were not repeated."
    for name, reason in results.failures.items():
        yield f"- **{name} dropped out**: {reason}"


def _header(*titles: str) -> Iterator[str]:
    yield _line(titles)
    yield "|" + "---|" * len(titles)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"

"""Steps that could be far slower than their size suggests.

One kind is compared with the least time that its bytes or its FLOPs need, and the other with the
same step when it samples greedily. Dummy weights give nearly flat logits, so top-p keeps most
tokens.
"""

import functools
from dataclasses import replace

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.harness import GREEDY, PENALTIES, TOP_P, Case, Harness
from benchmarks.gpu.results import Figure
from benchmarks.gpu.timing import measure_limits
from splitserve.protocol.request import Sampling

_ONE_LONG_TARGET = 1.2
_SAMPLINGS = {
    "top-p": TOP_P,
    "top-k": Sampling(temperature=0.8, top_k=50),
    "top-k and top-p": Sampling(temperature=0.8, top_k=50, top_p=0.9),
    "top-p with penalties": PENALTIES,
}


def run(bench: Bench) -> None:
    shapes = [pair for pair in _shapes(bench) if bench.wants(pair[0].name)]
    samplings = [pair for pair in _samplings(bench) if bench.wants(pair[0].name)]
    if not (cases := [case for case, _ in shapes + samplings]):
        return
    limits, model = measure_limits(bench), bench.source.spec
    harness = Harness(bench.source, bench.device, cases)
    for case, target in shapes:
        step = harness.time(case)
        least_s, of = max(
            (limits.memory_seconds(model, step.chunks), "bytes"),
            (limits.matrix_seconds(model, step.chunks), "FLOPs"),
        )
        ratio, note = step.seconds / least_s, f"{1e3 * step.seconds:.2f} ms"
        bench.record(Figure(case.name, ratio, f"x its {of}", at_most=target, note=note))
    greedy_seconds = functools.cache(lambda case: harness.time(case).seconds)
    for case, greedy in samplings:
        seconds, greedy_s = harness.time(case).seconds, greedy_seconds(greedy)
        note = f"{1e3 * seconds:.2f} ms; greedy {1e3 * greedy_s:.2f}"
        bench.record(Figure(case.name, seconds / greedy_s, "x greedy", note=note))


def _shapes(bench: Bench) -> list[tuple[Case, float | None]]:
    """Each with its target, if it has one."""
    streams, context, long = map(bench.scaled, (128, 1024, 32000))
    contexts = [context] * (streams - 1)
    one_long = Case(f"decode {streams}x{context}, one at {long}", [long, *contexts], (), GREEDY)
    others = [Case(f"decode {streams}x{context}, none long", [context, *contexts], (), GREEDY)]
    for tokens in map(bench.scaled, (16, 256)):
        others.append(Case(f"chunk of {tokens} after {long}", (), [(long, tokens)], GREEDY))
    for count, tokens in (map(bench.scaled, pair) for pair in ((8, 32), (64, 448), (128, 1920))):
        name = f"mixed {count}x{context} and a prompt of {tokens}"
        others.append(Case(name, [context] * count, [(0, tokens)], GREEDY))
    return [(one_long, _ONE_LONG_TARGET), *((case, None) for case in others)]


def _samplings(bench: Bench) -> list[tuple[Case, Case]]:
    """Each with its greedy counterpart."""
    pairs, context = [], bench.scaled(1024)
    for count in (1, bench.scaled(256)):
        greedy = Case(f"{count}x{context}", (context,) * count, (), GREEDY)
        for name, sampling in _SAMPLINGS.items():
            case = replace(greedy, name=f"{name} at {greedy.name}", sampling=sampling)
            pairs.append((case, greedy))
    return pairs

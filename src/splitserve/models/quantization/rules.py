"""From a config's lists of modules to the scheme of each of the model's matrices."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from splitserve.errors import ModelError
from splitserve.models.families import FAMILIES
from splitserve.models.layers.base import WeightSpec
from splitserve.models.loader.tensors import modules
from splitserve.models.spec import BlockQuantization, ModelSpec, Scheme, SchemeUse

EVERY_MATRIX = "Linear"
_MATCH_TIMEOUT_S = 1.0


class Rule(NamedTuple):
    targets: Sequence[str]
    scheme: Scheme | str | None  # or what is not supported about it; None leaves them in floats


class _Patterns:
    """Modules' names, the ends of names, globs, and regular expressions after "re:".

    A module's name stands for those inside it too.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        import regex  # unlike `re`, it can give up on a pattern that backtracks for ever

        self._names = set(patterns)
        globs = (p for p in patterns if "*" in p and not p.startswith("re:"))
        sources = [fnmatch.translate(glob + inside) for glob in globs for inside in ("", ".*")]
        sources += (p.removeprefix("re:") for p in patterns if p.startswith("re:"))
        try:
            self._expressions = [regex.compile(source) for source in sources]
        except regex.error as error:
            raise ModelError(f"{error.pattern!r} is not a regular expression: {error}") from None

    def match(self, names: Sequence[str], parts: set[str]) -> bool:
        if not self._names.isdisjoint(parts):
            return True
        try:
            return any(
                e.match(n, timeout=_MATCH_TIMEOUT_S) for e in self._expressions for n in names
            )
        except TimeoutError:
            raise ModelError(f"a pattern takes too long to match {names[0]}; simplify it") from None


def resolve(spec: ModelSpec, method: str, rules: Sequence[Rule]) -> BlockQuantization | None:
    """The first rule that names a matrix decides its scheme."""
    patterns = [(_Patterns(rule.targets), rule.scheme) for rule in rules]
    schemes = []
    for weight, names in _matrices(spec):
        parts = {EVERY_MATRIX, *(part for name in names for part in _starts_and_ends(name))}
        scheme = next((scheme for each, scheme in patterns if each.match(names, parts)), None)
        if isinstance(scheme, str):
            raise ModelError(
                f"{names[0]} has {scheme}, which is not supported; "
                "docs/quantization.md lists the formats that are"
            )
        schemes.append((weight, scheme))
    return summarize(method, schemes)


def summarize(
    method: str, schemes: Iterable[tuple[WeightSpec, Scheme | None]]
) -> BlockQuantization | None:
    """`schemes` is of every matrix. The result is None if they are all in floats."""
    layers: dict[tuple[str, Scheme], list[int | None]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    bits: dict[str, float] = defaultdict(float)
    for weight, scheme in schemes:
        if scheme:
            layers[weight.name, scheme].append(weight.layer)
        if weight.kind == "linear":
            sizes[weight.name] += weight.size
            bits[weight.name] += weight.size * (scheme.held_bits(weight) if scheme else 16)
    if not layers:
        return None
    codes = "+".join(sorted({scheme.codes for _, scheme in layers}))
    quantized = {name for name, _ in layers}
    return BlockQuantization(
        name=codes if method.endswith(codes) else f"{method} {codes}",
        bits=tuple((name, bits[name] / size) for name, size in sizes.items() if name in quantized),
        method=method,
        uses=tuple(SchemeUse(name, tuple(at), scheme) for (name, scheme), at in layers.items()),
    )


def _matrices(spec: ModelSpec) -> Iterator[tuple[WeightSpec, list[str]]]:
    """With every name that a checkpoint may give it. Of experts, the first stands for all."""
    family = FAMILIES[spec.family]
    chosen = (combinations(family.prefixes, count) for count in range(len(family.prefixes) + 1))
    prefixes = dict.fromkeys("".join(each) for some in chosen for each in some)
    forms = [modules(spec, form) for form in family.experts] or [modules(spec)]
    for key, module in forms[0].items():
        if module.weight.kind in ("linear", "dense"):
            paths = dict.fromkeys(form[key].path.format(0) for form in forms)
            yield module.weight, [prefix + path for prefix in prefixes for path in paths]


def _starts_and_ends(name: str) -> Iterator[str]:
    yield name
    at = -1
    while (at := name.find(".", at + 1)) >= 0:
        yield name[:at]
        yield name[at + 1 :]

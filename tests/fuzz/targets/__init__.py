"""One target for each parser. A new one needs only an entry in its module's `TARGETS`."""

from tests.fuzz.targets import configs, markup, models, profiles, tokenizers, traces, wire

TARGETS = {
    name: target
    for module in (wire, configs, models, traces, profiles, markup, tokenizers)
    for name, target in module.TARGETS.items()
}

"""One target for each parser. A new one needs only an entry in its module's `TARGETS`."""

from tests.fuzz.targets import configs, markup, models, profiles, traces, wire

TARGETS = {
    name: target
    for module in (wire, configs, models, traces, profiles, markup)
    for name, target in module.TARGETS.items()
}

"""Making a rank's worker. torch is imported only for a back end that needs it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from splitserve.backends.base import Backend, BackendSetup, Floats
from splitserve.models.loader.version import read_unchanged
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.rank_messages import LoadedWeights, RankTable
from splitserve.worker.collectives.rendezvous import Rendezvous
from splitserve.worker.host import load_on_host
from splitserve.worker.worker import Pipeline, Worker, describe

_MakeBackend = Callable[[BackendSetup], Backend[Floats]]


def load_worker(
    launch: RankLaunch, rendezvous: Rendezvous, ranks: RankTable, pipeline: Pipeline[Floats]
) -> Worker[Any]:
    """On the thread that will run its steps. Blocks until the instance's other ranks call it.

    `pipeline` is for a worker in host memory. Devices send activations to each other directly.
    """

    def on_host(make_backend: _MakeBackend) -> Worker[Floats]:
        return load_on_host(launch, rendezvous.join(ranks.contacts), pipeline, make_backend)

    def load() -> Worker[Any]:
        if launch.instance.on_device:
            from splitserve.worker.device import start_on_device

            return start_on_device(launch, ranks.contacts[0].group_store, rendezvous.store_listener)
        from splitserve.backends.reference.backend import ReferenceBackend

        return on_host(partial(ReferenceBackend, load_weights=describe(launch)[1]))

    if launch.instance.backend == "native":
        return _load_native(launch, ranks.weights_version, on_host)
    worker, version = read_unchanged(launch.instance.model, ranks.weights_version, load)
    return replace(worker, weights=LoadedWeights(version))


def _load_native(
    launch: RankLaunch, version: str | None, on_host: Callable[[_MakeBackend], Worker[Floats]]
) -> Worker[Floats]:
    from splitserve.backends.cpu.backend import NativeBackend
    from splitserve.worker.weights import shared_weights

    weights: LoadedWeights | None = None

    def make_backend(setup: BackendSetup) -> Backend[Floats]:
        nonlocal weights
        name, shared = shared_weights(launch, version)  # held until the rank ends
        weights = LoadedWeights(shared.label, name)
        return NativeBackend(setup, shared.file.fileno())

    worker = on_host(make_backend)
    return replace(worker, weights=weights)

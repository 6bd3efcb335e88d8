"""Making a rank's worker. torch is imported only for a back end that needs it."""

from dataclasses import replace
from functools import partial
from typing import Any

from splitserve.backends.base import Backend, BackendSetup, Floats
from splitserve.models.decoder import Decoder
from splitserve.models.loader.version import read_unchanged
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.rank_messages import LoadedWeights, RankTable
from splitserve.worker.collectives.rendezvous import Rendezvous
from splitserve.worker.host import load_on_host
from splitserve.worker.worker import Pipeline, Worker, describe


def load_worker(
    launch: RankLaunch, door: Rendezvous, roster: RankTable, by_message: Pipeline[Floats]
) -> Worker[Any]:
    """On the thread that will run its steps. Blocks until the instance's other ranks call it."""
    if launch.instance.backend == "native":
        return _load_native(launch, door, roster, by_message)

    def load() -> Worker[Any]:
        if launch.instance.on_device:
            return _load_triton(launch, door, roster)
        from splitserve.backends.reference.backend import ReferenceBackend

        make_backend = partial(ReferenceBackend, build_model=describe(launch)[1])
        return load_on_host(launch, door.join(roster.contacts), by_message, make_backend)

    worker, version = read_unchanged(launch.instance.model, roster.weights_version, load)
    return replace(worker, weights=LoadedWeights(version))


def _load_native(
    launch: RankLaunch, door: Rendezvous, roster: RankTable, by_message: Pipeline[Floats]
) -> Worker[Floats]:
    from splitserve.backends.cpu.backend import NativeBackend
    from splitserve.worker.weights import BlankWeights, shared_weights

    weights: LoadedWeights | None = None

    def make_backend(setup: BackendSetup) -> Backend[Floats]:
        nonlocal weights
        name, shared = shared_weights(launch, roster.weights_version)  # held until the rank ends
        weights = LoadedWeights(shared.label, name)
        build_model = partial(Decoder, model=setup.model, shard=setup.shard, weights=BlankWeights())
        return NativeBackend(setup, build_model, shared.file.fileno())

    worker = load_on_host(launch, door.join(roster.contacts), by_message, make_backend)
    return replace(worker, weights=weights)


def _load_triton(launch: RankLaunch, door: Rendezvous, roster: RankTable) -> Worker[Any]:
    from splitserve.worker.collectives.devices import DeviceLinks
    from splitserve.worker.device import load_on_device, open_device

    device = open_device(launch)
    links = DeviceLinks(launch, device.place, roster.contacts[0].group_store, door.store_listener)
    return load_on_device(launch, device, links)

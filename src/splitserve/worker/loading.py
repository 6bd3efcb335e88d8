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
    launch: RankLaunch,
    rendezvous: Rendezvous,
    rank_table: RankTable,
    message_pipeline: Pipeline[Floats],
) -> Worker[Any]:
    """On the thread that will run its steps. Blocks until the instance's other ranks call it."""
    if launch.instance.backend == "native":
        return _load_native(launch, rendezvous, rank_table, message_pipeline)

    def load() -> Worker[Any]:
        if launch.instance.on_device:
            return _load_triton(launch, rendezvous, rank_table)
        from splitserve.backends.reference.backend import ReferenceBackend

        make_backend = partial(ReferenceBackend, build_model=describe(launch)[1])
        return load_on_host(
            launch, rendezvous.join(rank_table.contacts), message_pipeline, make_backend
        )

    worker, version = read_unchanged(launch.instance.model, rank_table.weights_version, load)
    return replace(worker, weights=LoadedWeights(version))


def _load_native(
    launch: RankLaunch,
    rendezvous: Rendezvous,
    rank_table: RankTable,
    message_pipeline: Pipeline[Floats],
) -> Worker[Floats]:
    from splitserve.backends.cpu.backend import NativeBackend
    from splitserve.worker.weights import BlankWeights, shared_weights

    weights: LoadedWeights | None = None

    def make_backend(setup: BackendSetup) -> Backend[Floats]:
        nonlocal weights
        # Held until the rank ends.
        name, shared = shared_weights(launch, rank_table.weights_version)
        weights = LoadedWeights(shared.label, name)
        build_model = partial(Decoder, model=setup.model, shard=setup.shard, weights=BlankWeights())
        return NativeBackend(setup, build_model, shared.file.fileno())

    worker = load_on_host(
        launch, rendezvous.join(rank_table.contacts), message_pipeline, make_backend
    )
    return replace(worker, weights=weights)


def _load_triton(launch: RankLaunch, rendezvous: Rendezvous, rank_table: RankTable) -> Worker[Any]:
    from splitserve.worker.collectives.devices import DeviceCommunicator
    from splitserve.worker.device import load_on_device, open_device

    device = open_device(launch)
    communicator = DeviceCommunicator(
        launch, device.place, rank_table.contacts[0].group_store, rendezvous.store_listener
    )
    return load_on_device(launch, device, communicator)

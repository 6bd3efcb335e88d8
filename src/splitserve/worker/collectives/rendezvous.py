"""Forming a rank's collectives: shared memory on one machine, and gloo across several."""

import socket
from typing import Protocol

from splitserve.backends.base import Collective, Exchange
from splitserve.config.network import Address
from splitserve.models.sharding import shard_of
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.rank_messages import GroupAddresses, RankAddresses
from splitserve.transport.memory import machine_id
from splitserve.transport.net.sockets import address_of, listen_local, listen_tcp
from splitserve.worker.collectives.shm import ShmCollective


class _HostCollective(Collective, Exchange, Protocol):
    pass


class _GroupListeners:
    def __init__(self, launch: RankLaunch, ranks: range) -> None:
        self._launch, self._ranks = launch, ranks
        self._local: socket.socket | None = None
        self.store: socket.socket | None = None
        name = ""
        if len(ranks) > 1 and not launch.instance.on_device:
            self._local, name = listen_local()
        if len(ranks) > 1 and launch.rank == ranks[0]:
            self.store = listen_tcp(launch.network)
        self.addresses = GroupAddresses(name, address_of(self.store) if self.store else None)

    def join(self, machines: list[str], addresses: list[GroupAddresses]) -> _HostCollective | None:
        """Both lists are by rank of the instance."""
        if self._local is None:
            return None
        launch, config, ranks = self._launch, self._launch.instance, self._ranks
        vocabs = [shard_of(config.model.spec, config.layout, rank).vocab for rank in ranks]
        with self._local:
            if len({machines[rank] for rank in ranks}) > 1 or config.disable_custom_all_reduce:
                from splitserve.worker.collectives.gloo import GlooCollective

                store = addresses[ranks[0]].store
                assert store is not None
                return GlooCollective(launch, ranks, vocabs, store, self.store)
            if self.store:
                self.store.close()
            sockets = [addresses[rank].socket for rank in ranks]
            return ShmCollective(launch, ranks, vocabs, sockets, self._local)


class Rendezvous:
    """Listens for this rank's groups before it knows where their other ranks are."""

    def __init__(self, launch: RankLaunch) -> None:
        tp_group, dp_group = launch.tp_group, launch.dp_group
        if launch.instance.on_device:  # all the instance's devices share one store
            tp_group, dp_group = range(launch.instance.layout.size), range(0)
        self._tp, self._dp = _GroupListeners(launch, tp_group), _GroupListeners(launch, dp_group)
        self.device_store_listener = self._tp.store

    def contact(self, address: Address) -> RankAddresses:
        return RankAddresses(
            address=address,
            machine=machine_id(),
            tp_group=self._tp.addresses,
            dp_group=self._dp.addresses,
        )

    def join(self, contacts: list[RankAddresses]) -> tuple[Collective | None, Exchange | None]:
        """Blocks until every rank of both groups has called it."""
        machines = [each.machine for each in contacts]
        collective = self._tp.join(machines, [each.tp_group for each in contacts])
        return collective, self._dp.join(machines, [each.dp_group for each in contacts])

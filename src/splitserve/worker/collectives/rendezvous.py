"""Forming a tensor parallel group: shared memory on one machine, and gloo across several."""

import socket

from splitserve.backends.base import Collective
from splitserve.config.network import Address
from splitserve.models.sharding import shard_of
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.rank_messages import RankAddresses
from splitserve.transport.memory import machine_id
from splitserve.transport.net.sockets import address_of, listen_local, listen_tcp
from splitserve.worker.collectives.shm import ShmCollective


class Rendezvous:
    """Listens for the group before this rank knows where the others are."""

    def __init__(self, launch: RankLaunch) -> None:
        self._launch = launch
        self._local: socket.socket | None = None
        self.store_listener: socket.socket | None = None
        self._local_name = ""
        tp = launch.instance.layout.tp
        if launch.instance.on_device:  # all the instance's devices share one store
            if launch.rank == 0 and launch.instance.layout.size > 1:
                self.store_listener = listen_tcp(launch.network)
        elif tp > 1:
            self._local, self._local_name = listen_local()
            if launch.rank % tp == 0:
                self.store_listener = listen_tcp(launch.network)

    def contact(self, address: Address) -> RankAddresses:
        return RankAddresses(
            address=address,
            machine=machine_id(),
            group_socket=self._local_name,
            group_store=address_of(self.store_listener) if self.store_listener else None,
        )

    def join(self, contacts: list[RankAddresses]) -> Collective | None:
        """Blocks until every rank of the group has called it."""
        if self._local is None:
            return None
        launch, config = self._launch, self._launch.instance
        group = [contacts[rank] for rank in launch.tp_group]
        vocabs = [shard_of(config.model.spec, config.layout, r).vocab for r in launch.tp_group]
        with self._local:
            if len({each.machine for each in group}) > 1 or config.disable_custom_all_reduce:
                from splitserve.worker.collectives.gloo import GlooCollective

                assert group[0].group_store is not None
                return GlooCollective(launch, vocabs, group[0].group_store, self.store_listener)
            if self.store_listener:
                self.store_listener.close()
            return ShmCollective(launch, vocabs, [each.group_socket for each in group], self._local)

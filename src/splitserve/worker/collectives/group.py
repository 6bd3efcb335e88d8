"""Forming a tensor parallel group: shared memory on one machine, and gloo across several."""

import socket

from splitserve.backends.base import Collective
from splitserve.config.network import Address
from splitserve.models.sharding import shard_of
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.rank_messages import RankAddresses
from splitserve.transport.memory import machine_id
from splitserve.transport.sockets import address_of, listen_local, listen_tcp
from splitserve.worker.collectives.member import GroupMember
from splitserve.worker.collectives.shm import ShmCollective


class GroupDoor:
    """Listens for the group before this rank knows where the others are."""

    def __init__(self, launch: RankLaunch) -> None:
        self._launch = launch
        self._local: socket.socket | None = None
        self.store_listener: socket.socket | None = None
        self._local_name = ""
        tp = launch.instance.layout.tp
        if launch.instance.on_device:  # all the instance's devices meet at one store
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

    def join(self, roster: list[RankAddresses]) -> Collective | None:
        """Blocks until every rank of the group has called it."""
        if self._local is None:
            return None
        launch, settings = self._launch, self._launch.instance
        first = launch.rank - launch.rank % settings.layout.tp
        ranks = range(first, first + settings.layout.tp)
        member = GroupMember(
            index=launch.rank - first,
            ranks=ranks,
            contacts=[roster[rank] for rank in ranks],
            vocabs=[shard_of(settings.model.spec, settings.layout, rank).vocab for rank in ranks],
            network=launch.network,
            timeouts=settings.timeouts,
        )
        with self._local:
            machines = {contact.machine for contact in member.contacts}
            if len(machines) > 1 or settings.disable_custom_all_reduce:
                from splitserve.worker.collectives.gloo import GlooCollective

                return GlooCollective(member, self.store_listener)
            if self.store_listener:
                self.store_listener.close()
            return ShmCollective(member, self._local)

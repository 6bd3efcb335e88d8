"""Making a rank's worker. torch is imported only for a back end that needs it."""

from typing import Any

from splitserve.backends.base import Floats
from splitserve.spec.ranks import Contact, RankLaunch
from splitserve.worker.collectives.group import GroupDoor
from splitserve.worker.host import load_on_host
from splitserve.worker.worker import Pipeline, Worker


def load_worker(
    launch: RankLaunch, door: GroupDoor, roster: list[Contact], by_message: Pipeline[Floats]
) -> Worker[Any]:
    """On the thread that will run its steps. Blocks until the instance's other ranks call it."""
    if not launch.instance.on_device:
        return load_on_host(launch, door.join(roster), by_message)

    from splitserve.worker.collectives.devices import DeviceLinks
    from splitserve.worker.device import load_on_device, open_device

    device = open_device(launch)
    links = DeviceLinks(launch, device.place, roster[0].group_store, door.store_listener)
    return load_on_device(launch, device, links)

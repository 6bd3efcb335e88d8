"""An instance with the real core and the real protocol, whose steps only take time."""

import asyncio
import random
import time

from splitserve.core.commands import Link, RunStep, Send
from splitserve.core.instance import Instance
from splitserve.core.settings import Limits, Timeouts
from splitserve.runtime.channel import AnyMessage
from splitserve.runtime.switchboard import Switchboard
from splitserve.spec.geometry import Layout
from splitserve.spec.messages import Message
from splitserve.spec.network import Network
from splitserve.spec.peers import Address, Fingerprint, InstanceInfo
from splitserve.spec.plan import StepPlan
from splitserve.spec.status import Role

_LIMITS = Limits(num_blocks=1 << 20, block_size=16, max_step_tokens=8192, max_running=1024)
_WORDS = range(1000, 20000)


def simulated_info(
    address: Address, role: Role, model_digest: str, version: str = ""
) -> InstanceInfo:
    return InstanceInfo(
        id=f"simulated-{address.port}",
        incarnation=address.port,
        role=role,
        address=address,
        layout=Layout(),
        backend="simulated",
        fingerprint=Fingerprint(
            model=model_digest,
            weights_version=version,
            dtype="bfloat16",
            block_size=_LIMITS.block_size,
            kv_format="none",
        ),
        kv_tokens=_LIMITS.num_blocks * _LIMITS.block_size,
        max_model_len=1 << 20,
        max_running=_LIMITS.max_running,
        pids=[],
        transports=(),
        endpoints=[],
    )


class SimulatedInstance:
    def __init__(self, token: str, model_digest: str, version: str, step_s: float) -> None:
        self._step_s = step_s
        self._switchboard = Switchboard(Network(token=token), self._receive, lambda *_: None)
        self.info = simulated_info(self._switchboard.listen(), "both", model_digest, version)
        self._core = Instance(_LIMITS, Timeouts(), self.info.incarnation)

    def _receive(self, link: Link, message: AnyMessage) -> None:
        assert isinstance(message, Message)
        self._core.receive(link, message, time.monotonic())
        self._flush()

    def _finish(self, plan: StepPlan) -> None:
        draws = sum(chunk.draw is not None for chunk in plan.chunks)
        self._core.step_done(random.choices(_WORDS, k=draws), time.monotonic())
        self._flush()

    def _flush(self) -> None:
        for command in self._core.commands(time.monotonic()):
            if isinstance(command, Send):
                self._switchboard.send(command.link, command.message)
            elif isinstance(command, RunStep):
                asyncio.get_running_loop().call_later(self._step_s, self._finish, command.plan)

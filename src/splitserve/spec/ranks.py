"""The plain data that starts a rank, and what ranks say to their supervisor and to each other."""

from typing import Literal, NamedTuple

import msgspec

from splitserve.spec.geometry import Layout
from splitserve.spec.model import DType, ModelSource
from splitserve.spec.network import Network
from splitserve.spec.peers import Address, InstanceInfo, KvEndpoint, SharedCores
from splitserve.spec.plan import Compile, Forget, Pick, StepPlan
from splitserve.spec.status import Role

BackendName = Literal["native", "triton", "reference"]
DeviceName = Literal["cpu", "cuda"]
TransportName = Literal["cuda-ipc", "shm", "nixl", "mooncake", "tcp"]


class RankId(NamedTuple):
    instance: str
    rank: int

    def __str__(self) -> str:
        return f"{self.instance} rank {self.rank}"


class InstanceSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The engine's options for one instance, with every default worked out."""

    id: str
    role: Role
    layout: Layout
    model: ModelSource
    device: DeviceName
    backend: BackendName
    dtype: DType
    max_model_len: int
    block_size: int
    num_blocks: int | None  # None: as many as the GPUs have room for
    gpu_utilization: float
    graphs: bool
    swap_blocks: int
    prefix_caching: bool
    max_running: int
    max_step_tokens: int
    max_context_tokens: int | None = None
    transports: tuple[TransportName, ...]  # best first; none if it never hands off
    custom_all_reduce: bool = True
    lends_cores: bool = False
    worker_timeout_s: float
    step_timeout_s: float
    startup_timeout_s: float

    @property
    def on_device(self) -> bool:
        """Whether a step is queued on a device, and the host goes on without waiting for it."""
        return self.backend == "triton"


class RankLaunch(msgspec.Struct, frozen=True, kw_only=True):
    instance: InstanceSettings
    rank: int
    supervisor: Address
    network: Network
    threads: int = 1
    cores: tuple[int, ...] = ()  # for the compute threads; none: wherever the system puts them
    shared_cores: SharedCores | None = None
    gpu: int = 0  # within the rank's `CUDA_VISIBLE_DEVICES`
    gpu_sharers: int = 1  # ranks on that GPU, this one included

    @property
    def id(self) -> RankId:
        return RankId(self.instance.id, self.rank)


class Contact(msgspec.Struct, frozen=True, kw_only=True):
    """How the ranks of an instance reach one of their own."""

    address: Address
    machine: str
    group_socket: str = ""  # for tensor parallelism on one machine
    group_store: Address | None = None  # across machines or devices, on the first rank to share it


class LoadedWeights(NamedTuple):
    version: str  # of what the rank holds
    shared_as: str | None = None  # the name by which others on its machine can get them


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


# Rank to supervisor


class Hello(_Message, frozen=True):
    id: RankId
    pid: int
    incarnation: int
    contact: Contact


class Loaded(_Message, frozen=True):
    backend: str
    kv_format: str
    num_blocks: int
    endpoint: KvEndpoint
    weights: LoadedWeights
    shared_cores: SharedCores | None = None


class Beat(_Message, frozen=True):
    step_s: float  # how long the current step has run
    requests: int  # that the instance holds; only rank 0 knows


class Notice(_Message, frozen=True):
    text: str


class Crashed(_Message, frozen=True):
    cause: str
    blames_peer: bool  # likely an effect of another rank's failure
    blames_checkpoint: bool = False  # so a replacement will fail too, until the files are put right


# Supervisor to rank


class Roster(_Message, frozen=True):
    contacts: list[Contact]  # by rank
    weights_version: str | None = None  # the only one that may be loaded, once any rank has loaded


class Drain(_Message, frozen=True):
    """Tell routers to send nothing new."""


# Between the ranks of an instance


class StepOrder(_Message, frozen=True):
    plan: StepPlan


class StepDone(_Message, frozen=True):
    rank: int
    sampled: list[Pick]  # empty but on the rank that samples
    seconds: float = 0.0  # since it began, or since the step before it ended if that was later


class Residual(_Message, frozen=True):
    """One step's activations, for the next pipeline stage."""

    float32s: bytes


class PullOrder(_Message, frozen=True):
    id: int
    source: InstanceInfo
    source_blocks: list[int]
    target_blocks: list[int]


class PullDone(_Message, frozen=True):
    id: int
    size_bytes: int
    transports: list[str]
    error: str | None


class CompileDone(_Message, frozen=True):
    sequence: int
    error: str | None


class PullStuck(_Message, frozen=True):
    """The pull has failed, and may write until its `PullDone`."""

    id: int
    error: str


class ProofOrder(_Message, frozen=True):
    source: InstanceInfo


class ProofDone(_Message, frozen=True):
    source: int  # its incarnation
    error: str | None


Outcome = StepDone | PullDone | PullStuck | ProofDone | CompileDone
RankMessage = (
    Hello | Loaded | Beat | Notice | Crashed | Roster | Drain
    | StepOrder | StepDone | Residual | PullOrder | PullDone | PullStuck | ProofOrder | ProofDone
    | Compile | Forget | CompileDone
)  # fmt: skip

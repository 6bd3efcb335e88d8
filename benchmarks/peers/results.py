"""What a run was asked to do, and its raw results."""

from pathlib import Path

import msgspec

from splitserve.bench.goodput import GoodputTrial
from splitserve.config.slo import SLOConfig
from splitserve.errors import ConfigError

FORMAT_VERSION = 1
_TTFT_S = {"chat": 1.0, "summary": 2.0, "agent": 2.0}
_TPOT_S = 0.05


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    systems: list[str]
    rows: list[str]
    rounds: int
    one_stream: tuple[int, int]  # tokens in and out
    prefill: int
    streams: tuple[int, int, int]  # how many, and tokens in and out
    long_prompt: int
    requests: int
    length_scale: float
    seed: int
    goodput_minutes: float
    time_scale: float  # of the objectives, and of the time between long prompts
    has_experts: bool = False  # such models have targets of their own
    gguf: str | None = None  # the file's type, if the weights are quantised
    pool_tokens: int = 0  # of ours in `agent`, before `length_scale`

    @property
    def has_sessions(self) -> bool:
        return "agent" in self.rows

    @property
    def scaled_pool(self) -> int:
        return round(self.pool_tokens * self.length_scale)

    @property
    def longest(self) -> int:
        """Tokens in the longest request whose length is fixed."""
        if self.has_sessions:
            return 0
        lengths = (sum(self.one_stream), self.prefill + 1, sum(self.streams[1:]))
        return max(*lengths, (self.long_prompt + 2) * ("interference" in self.rows))

    def objectives(self, row: str) -> SLOConfig:
        return SLOConfig(_TTFT_S[row] * self.time_scale, _TPOT_S * self.time_scale)


class Started(msgspec.Struct, frozen=True):
    command: list[str]
    variables: dict[str, str]
    version: dict[str, str]


class Results(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    cpu: str
    cores: int
    isa: str  # of our kernels
    plan: Plan
    is_complete: bool = False
    started: dict[str, Started] = {}
    failures: dict[str, str] = {}  # by system
    # By figure, then by system, in the order taken: equal indices are from the same round.
    samples: dict[str, dict[str, list[float]]] = {}
    trials: dict[str, dict[str, list[GoodputTrial]]] = {}  # by workload, then by system
    out_of_time: list[str] = []  # workloads whose search was cut short

    def add(self, figure: str, system: str, *values: float) -> None:
        self.samples.setdefault(figure, {}).setdefault(system, []).extend(values)

    def save(self, path: Path) -> None:
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_bytes(msgspec.json.encode(self))
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict)
            if (version := fields.get("format_version")) != FORMAT_VERSION:
                raise ConfigError(f"{path} has format {version!r}, not {FORMAT_VERSION}")
            return msgspec.convert(fields, cls)
        except (OSError, msgspec.DecodeError) as error:
            raise ConfigError(f"can't read results from {path}: {error}") from None

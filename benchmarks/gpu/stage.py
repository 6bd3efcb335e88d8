"""What the runner and a stage's process tell each other. It imports only the standard library."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.gpu.results import Figure, Outcome

_PROGRESS = "progress.json"


@dataclass(frozen=True)
class Stage:
    name: str
    timeout_s: float
    summary: str
    package: str = "benchmarks.gpu.stages"
    needs_device: bool = True

    @property
    def module(self) -> str:
        """It has a `run(bench: Bench)`."""
        return f"{self.package}.{self.name}"


@dataclass(frozen=True)
class Settings:
    device: str = "cuda"
    model: str | None = None
    data: str | None = None
    picks: list[str] = field(default_factory=list)
    all_cases: bool = False


@dataclass
class Progress:
    """It is saved at each change, so a stage that is killed keeps what it had measured."""

    figures: dict[str, Figure] = field(default_factory=dict)
    machine: str = ""
    outcome: Outcome | None = None
    reason: str = ""

    def save(self, folder: Path) -> None:
        unfinished = folder / f"{_PROGRESS}.new"
        unfinished.write_text(json.dumps(asdict(self)))
        unfinished.replace(folder / _PROGRESS)

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        if not (folder / _PROGRESS).exists():
            return cls()
        fields = json.loads((folder / _PROGRESS).read_text())
        figures = {name: Figure(**each) for name, each in fields.pop("figures").items()}
        return cls(figures, **fields)

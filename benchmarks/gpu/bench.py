"""What a stage is given: the settings, the model, the device, and a place for its figures."""

import functools
import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.gpu.results import Figure, Outcome
from benchmarks.gpu.stage import Progress, Settings
from testkit.checkpoints import write_llama_8b

if TYPE_CHECKING:
    from splitserve.backends.cuda.device import Device
    from splitserve.models.spec import ModelSource

DTYPE = "bfloat16"


class SkippedError(Exception):
    """The stage can't run with these settings."""


class Bench:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.progress = settings, Progress()
        self.folder = folder  # for the stage's files, which go when it ends
        self.on_gpu = settings.device == "cuda"
        self._began = time.monotonic()

    def record(self, figure: Figure, *, quiet: bool = False) -> None:
        """It replaces any earlier figure of its name."""
        self.progress.figures[figure.name] = figure
        self.progress.save(self.folder)
        if not quiet:
            self.log("  ".join(filter(None, figure.cells())))

    def log(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:6.1f} s  {text}")

    def end(self, outcome: Outcome, reason: str = "") -> None:
        self.progress.outcome, self.progress.reason = outcome, reason
        self.progress.save(self.folder)

    def wants(self, case: str, *, is_usual: bool = True) -> bool:
        """A case that is not usual runs only if it is picked, or with `--all-cases`."""
        if self.settings.picks:
            return any(text in case for text in self.settings.picks)
        return is_usual or self.settings.all_cases

    def scaled(self, count: int) -> int:
        """A count of tokens or sequences. For the interpreter, 1,024 is 11 and 32,000 is 38."""
        return count if self.on_gpu else round(count**0.35)

    @functools.cached_property
    def model_folder(self) -> Path:
        """It holds only a config.json."""
        folder = self.folder / "model"
        folder.mkdir()
        if self.settings.model:
            shutil.copy(Path(self.settings.model, "config.json"), folder)
        else:
            write_llama_8b(folder)
        return folder

    @functools.cached_property
    def source(self) -> "ModelSource":
        """The model, with dummy weights."""
        from splitserve.models.loader.source import find_model

        return find_model(self.model_folder, dummy_weights=True)

    @functools.cached_property
    def device(self) -> "Device":
        import torch
        import triton

        from splitserve.backends.cuda.device import Device
        from splitserve.backends.cuda.gpu import Gpu

        device = Gpu(0) if self.on_gpu else Device()
        name = torch.cuda.get_device_name(0) if self.on_gpu else "Triton's interpreter"

        self.progress.machine = f"{name}, torch {torch.__version__}, Triton {triton.__version__}"
        return device

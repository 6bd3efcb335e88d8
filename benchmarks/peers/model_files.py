"""The model in each peer's format, made once by that peer's own tools.

Use it only where there is no route out.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.install import PeerEnvironment, Unavailable, last_line
from splitserve.models.spec import ModelSource

GGUF_TYPES = ("Q4_0", "Q4_K_M", "Q8_0")
_INT4 = ("--ratio", "1", "--group-size", "128", "--group-size-fallback", "adjust")

Command = list[str | Path]


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    model: ModelSource

    @property
    def no_telemetry(self) -> dict[str, str]:
        """Peers keep their caches and their consent to telemetry in a home of their own."""
        home = self.folder / "home"
        home.mkdir(exist_ok=True)
        return {"HOME": str(home), "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def gguf(self, kind: str) -> Path:
        """`kind` is llama.cpp's name for a file's type. The others are made from the BF16 file."""
        llama = PeerEnvironment(self.folder, "llama.cpp")

        def command(target: Path) -> Command:
            if kind != "BF16":
                return [llama.program("llama-quantize"), self.gguf("BF16"), target, kind]
            converter = [sys.executable, llama.root / "src" / "convert_hf_to_gguf.py"]
            return [*converter, self.model.folder, "--outtype", "bf16", "--outfile", target]

        return self.cached("gguf", f"{kind}.gguf", command)

    def openvino(self, weights: str) -> Path:
        """A folder, exported by Optimum, and compressed by NNCF with no calibration data."""
        command: Command = [PeerEnvironment(self.folder, "openvino").program("optimum-cli")]
        command += ["export", "openvino", "--model", self.model.folder, "--weight-format", weights]
        command += ["--task", "text-generation-with-past", *_INT4 * (weights == "int4")]
        return self.cached("openvino-models", weights, lambda target: [*command, target])

    def cached(self, subfolder: str, name: str, command: Callable[[Path], Command]) -> Path:
        """Unless it exists, runs the command that writes it to the path that it is given."""
        path = self.folder / subfolder / f"{self.model.digest}-{name}"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            unfinished = path.with_name(f"{path.name}.part")
            self.run(*command(unfinished))
            unfinished.replace(path)
        return path

    def run(self, *command: str | Path) -> None:
        log = self.folder / "logs" / "prepare.log"
        with log.open("w") as output:
            ended = subprocess.run(
                command, stdout=output, stderr=output, env=os.environ | self.no_telemetry
            )
        if ended.returncode:
            raise Unavailable(f"it could not be prepared: {last_line(log)}")

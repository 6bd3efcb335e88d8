"""What lets a stage and its workers run from a checkout, on a host that lacks some packages."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def stage_environment(device: str, wheels: Path, packages: Path) -> dict[str, str]:
    """If any of `wheels` is missing, installs them into the empty folder `packages`."""
    files = sorted(wheels.glob("*.whl"))
    if not all(_is_installed(file.name.partition("-")[0]) for file in files):
        # All of them, since their versions were chosen to go together.
        print(f"installing the wheels in {wheels} for this run", flush=True)
        flags = [
            "--quiet",
            "--no-index",
            "--no-deps",
            "--no-compile",
            "--disable-pip-version-check",
        ]
        command = [sys.executable, "-m", "pip", "install", *flags, "--target", packages, *files]
        subprocess.run(list(map(str, command)), check=True, timeout=300)
    path = [ROOT / "src", ROOT, packages, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(each) for each in path if each),
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": "1" if device == "cpu" else "0",
        "HF_HUB_OFFLINE": "1",
    }


def _is_installed(name: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=name))

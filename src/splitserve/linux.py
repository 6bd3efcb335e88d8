"""The check that comes before any import that only Linux has. It imports nothing of ours."""

import sys


def why_unsupported() -> str | None:
    if (system := sys.platform) == "linux":
        return None
    system = {"darwin": "macOS", "win32": "Windows"}.get(system, system)
    return f"splitserve needs Linux, and this is {system}; run it in a Linux container or on WSL 2"

"""Where a model runs, and how its KV moves."""

from typing import Literal

BackendName = Literal["native", "triton", "reference"]
DeviceName = Literal["cpu", "cuda"]
TransportName = Literal["cuda-ipc", "shm", "nixl", "mooncake", "tcp"]

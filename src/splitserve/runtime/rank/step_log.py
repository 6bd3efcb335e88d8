"""An opt-in record of each step's shape and duration, for `splitserve profile --from-steps`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from splitserve.errors import ConfigError
from splitserve.protocol import step_log
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.step import Chunk
from splitserve.protocol.step_shape import step_shape

logger = logging.getLogger("splitserve")


class StepLog:
    """Each line is written at once, since a rank is ended by SIGKILL. It holds no token."""

    def __init__(self, path: Path, header: step_log.StepLogHeader) -> None:
        self._path = path
        self._room_bytes = step_log.MAX_STEP_LOG_BYTES
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise ConfigError(
                f"{step_log.STEP_LOG_VARIABLE}: can't write in {path.parent}: {error.strerror}"
            ) from None
        self._write(header)

    @classmethod
    def if_asked_for(cls, launch: RankLaunch, backend: str) -> "StepLog | None":
        folder, config = os.environ.get(step_log.STEP_LOG_VARIABLE), launch.instance
        if not folder or launch.rank != 0:
            return None
        header = step_log.StepLogHeader(
            subject=step_log.ProfiledModel.of(config.model, config.dtype),
            instance=config.id,
            layout=config.layout,
            device=config.device,
            backend=backend,
        )
        name = f"{config.role}-{os.getpid()}{step_log.STEP_LOG_SUFFIX}"
        return cls(Path(folder).expanduser() / name, header)

    def record(self, began: float, seconds: float, threads: int, chunks: Sequence[Chunk]) -> None:
        if not self._file.closed:
            shape = step_shape(chunks)[: step_log.LOGGED_SHAPE_FIELDS]
            self._write((round(began, 6), round(seconds, 7), threads, shape))

    def close(self) -> None:
        self._file.close()

    def _write(self, entry: step_log.StepLogHeader | tuple[object, ...]) -> None:
        line = msgspec.json.encode(entry) + b"\n"
        self._room_bytes -= len(line)
        if self._room_bytes < 0:
            self._give_up(f"it has reached {step_log.MAX_STEP_LOG_BYTES >> 20} MiB")
            return
        try:
            self._file.write(line)
        except OSError as error:
            self._give_up(str(error.strerror))

    def _give_up(self, cause: str) -> None:
        logger.warning("no more steps go to %s: %s", self._path, cause)
        self.close()

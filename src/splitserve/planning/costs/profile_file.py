"""The file that `splitserve profile` saves."""

import contextlib
import datetime
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from splitserve.config.model import DType
from splitserve.errors import ConfigError
from splitserve.models.spec import ModelSource
from splitserve.planning.costs.base import Contention, Costs, Hardware, HostCosts
from splitserve.planning.costs.curves import Collectives, Curve, Curves, FitError
from splitserve.protocol.step_log import ProfiledModel

FORMAT = "splitserve-profile"
VERSION = 2
_MOST_DEVICES = 4096


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["splitserve-profile"] = "splitserve-profile"
    version: int = VERSION
    method: Literal["probes", "step log"]
    created: str
    subject: ProfiledModel
    backend: str
    hardware: Hardware
    host: HostCosts
    sharing: Contention
    curves: Annotated[list[Curve], msgspec.Meta(min_length=1, max_length=1024)]
    collectives: Collectives | None
    errors: list[FitError]
    notes: list[str]

    def __post_init__(self) -> None:
        if len({(curve.tp, curve.threads) for curve in self.curves}) < len(self.curves):
            raise ValueError("two curves have the same tp and threads")
        if not all(curve.tokens.seconds(1) + curve.draws.seconds(1) for curve in self.curves):
            raise ValueError("a curve gives a step no time")
        if self.hardware.devices_per_node > _MOST_DEVICES or self.hardware.memory_bytes >> 60:
            raise ValueError(f"a node has over {_MOST_DEVICES} devices, or an exabyte of memory")

    def costs(self, model: ModelSource) -> Costs:
        verb = "measured" if self.method == "probes" else "measured in a live run"
        return Costs(
            origin="measured",
            label=f"{verb} on {self.hardware.name} ({self.backend}), {self.created[:10]}",
            notes=tuple(self.notes),
            dtype=self.subject.dtype,
            hardware=self.hardware,
            host=self.host,
            sharing=self.sharing,
            steps=Curves(model.spec, self.curves, self.collectives),
            activation_bytes=model.spec.hidden_size * 4,
        )


def timestamp() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def check_subject(timed: ProfiledModel, model: ModelSource, dtype: DType, path: str) -> None:
    wanted = ProfiledModel.of(model, dtype)
    fix = f"run `splitserve profile {model.name}` with the flags that you will serve with"
    for name, size in wanted.sizes.items():
        if timed.sizes.get(name) != size:
            raise ConfigError(
                f"{path} is for {timed.name}, whose {name} is {timed.sizes.get(name)}, and that of "
                f"{model.name} is {size}; {fix}"
            )
    if timed.quantization != wanted.quantization:
        was, is_now = (each.quantization or "not quantised" for each in (timed, wanted))
        raise ConfigError(f"{path} is for weights that are {was}, and these are {is_now}; {fix}")
    if timed.kv_quantization != wanted.kv_quantization:
        was, is_now = (each.kv_quantization or "auto" for each in (timed, wanted))
        raise ConfigError(f"{path} is for --kv-cache-dtype {was}, not {is_now}; {fix}")
    if timed.dtype != dtype:
        raise ConfigError(
            f"{path} is for {timed.dtype}, not {dtype}; give --dtype {timed.dtype}, or {fix}"
        )


def check_writable(path: str) -> None:
    with _staged(path, b""):
        pass


def save_profile(profile: Profile, path: str) -> None:
    """A reader finds the old file or the new one, and never a part of either."""
    with _staged(path, msgspec.json.format(msgspec.json.encode(profile)) + b"\n") as commit:
        commit()


@contextlib.contextmanager
def _staged(path: str, data: bytes) -> Iterator[Callable[[], object]]:
    """Writes a temporary file beside `path`, and yields the function that renames it to `path`."""
    target = _target(path)
    temporary = target.with_name(f".splitserve-{secrets.token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield lambda: temporary.replace(target)
    except OSError as error:
        raise ConfigError(f"can't write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _target(path: str) -> Path:
    target = os.path.realpath(os.path.expanduser(path))
    if path.endswith("/") or (os.path.exists(target) and not os.path.isfile(target)):
        raise ConfigError(f"can't write {path!r}: it is not a plain file; give a file's name")
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise ConfigError(f"can't write {path}: it is read-only")
    folder, name = os.path.split(target)
    with contextlib.suppress(OSError):
        if len(os.fsencode(name)) > os.pathconf(folder, "PC_NAME_MAX"):
            raise ConfigError(f"can't write {path}: its name is too long")
    return Path(target)

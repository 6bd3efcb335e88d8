"""Which checks run, and in what order. With no address given, none leaves this machine."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address, TransferEngineConfig
from splitserve.doctor import addresses, etcd, gpus, kv, machine, packages, router
from splitserve.doctor.results import Check, CheckResult
from splitserve.doctor.runner import run_checks
from splitserve.runtime.discovery.base import JoinUrl

# Importing torch from a cold network disk can take most of this.
_CHECK_TIMEOUT_S = 60.0
_UNEXPECTED = "this check should not fail here; serving may still work"


@dataclass(frozen=True, kw_only=True)
class Checklist:
    config: EngineConfig  # the flags that a server would be given
    url: JoinUrl | None = None
    join: JoinUrl | None = None
    target: Address | None = None
    timeout_s: float
    api_key: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    def run(self) -> Iterator[CheckResult]:
        checks = [*self._machine_checks(), *self._deployment_checks()]
        secrets = (self.api_key, self.token, self.join.access.password if self.join else None)
        return run_checks(checks, _CHECK_TIMEOUT_S + 2 * self.timeout_s, secrets)

    def _machine_checks(self) -> Iterator[Check]:
        config = self.config
        yield Check("packages", packages.check_dependencies, packages.REINSTALL)
        yield Check("kernels", partial(machine.check_kernels, config), machine.REBUILD)
        yield Check("cores", machine.check_cores, _UNEXPECTED, is_needed=False)
        yield Check("memory", machine.check_memory, _UNEXPECTED, is_needed=False)
        yield Check("shared memory", machine.check_shared_memory, "lift `ulimit -v`")
        yield Check("open files", partial(machine.check_limits, config), _UNEXPECTED)
        yield Check("gpus", partial(gpus.check_gpus, config), gpus.CHECK_DRIVER)
        asked_for = {
            config.launcher,
            config.transport,
            config.device,
            self.join and self.join.scheme,
        }
        for extra in packages.EXTRAS:
            is_needed = extra in asked_for
            transfer_engine = config.transfer_engine() if is_needed else TransferEngineConfig()
            check = partial(packages.check_extra, extra, transfer_engine, is_needed=is_needed)
            yield Check(f"extra {extra}", check, packages.reinstall(extra), is_needed)
        check = partial(addresses.check_addresses, config, self.join)
        yield Check("address", check, "check --node-ip and --join")
        # Mooncake and NIXL listen on every interface, so they start only if they are named.
        names = ("cuda-ipc", "shm", "tcp") if config.transport == "auto" else (config.transport,)
        for name in names:
            yield Check(
                f"kv {name}", partial(kv.check_local_path, config, name), kv.OTHER_TRANSPORT
            )

    def _deployment_checks(self) -> Iterator[Check]:
        for url in dict.fromkeys(filter(None, (self.url, self.join))):
            if url.scheme == "etcd":
                check = partial(etcd.check_etcd, url, self.token, self.timeout_s)
                yield Check("etcd", check, etcd.CHECK_ETCD)
            else:
                asking = router.RouterCheck(
                    url, self.api_key, self.token, self.timeout_s, as_instance=url == self.join
                )
                yield Check("router", asking, router.CHECK_ADDRESS)
        if self.target:
            check = partial(kv.check_remote_path, self.config, self.target, self.timeout_s)
            yield Check("kv target", check, "give the target a --port-range that is open to here")

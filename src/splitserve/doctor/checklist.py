"""Which checks run, and in what order. With no address given, none leaves this machine."""

from collections.abc import Iterator
from functools import partial

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address, TransferEngineConfig, cluster_token
from splitserve.doctor import addresses, etcd, gpus, kv, kv_store, machine, packages, router
from splitserve.doctor.results import Check, CheckResult
from splitserve.doctor.runner import run_checks
from splitserve.runtime.discovery.base import JoinUrl

# Importing torch from a cold network disk can take most of this.
_CHECK_TIMEOUT_S = 60.0
_UNEXPECTED = "this check should not fail here; serving may still work"


def run_checklist(
    config: EngineConfig,
    *,
    url: JoinUrl | None,
    join: JoinUrl | None,
    target: Address | None,
    api_key: str | None,
    timeout_s: float,
) -> Iterator[CheckResult]:
    checks, token = list(_machine_checks(config, join)), cluster_token()
    for peer in dict.fromkeys(filter(None, (url, join))):
        if peer.scheme == "etcd":
            check = partial(etcd.check_etcd, peer, token, timeout_s)
            checks.append(Check("etcd", check, etcd.CHECK_ETCD))
        else:
            probe = router.RouterCheck(peer, api_key, token, timeout_s, as_instance=peer == join)
            checks.append(Check("router", probe, router.CHECK_ADDRESS))
    stores = config.kv_store()
    if stores.kv_store_dir:
        check = partial(kv_store.check_disk, stores.kv_store_dir, stores.disk_bytes)
        checks.append(Check("kv store folder", check, kv_store.OTHER_FOLDER))
    if stores.kv_store_mooncake:
        check = partial(kv_store.check_mooncake, config, stores.kv_store_mooncake)
        checks.append(Check("kv store master", check, kv_store.CHECK_MASTER))
    if target:
        check = partial(kv.check_remote_path, config, target, timeout_s)
        checks.append(Check("kv target", check, kv.OPEN_PORTS))
    secrets = (api_key, token, join.access.password if join else None)
    return run_checks(checks, _CHECK_TIMEOUT_S + 2 * timeout_s, secrets)


def _machine_checks(config: EngineConfig, join: JoinUrl | None) -> Iterator[Check]:
    """`config` has the flags that a server would be given."""
    yield Check("packages", packages.check_dependencies, packages.REINSTALL)
    yield Check("kernels", partial(machine.check_kernels, config), machine.REBUILD)
    yield Check("cores", machine.check_cores, _UNEXPECTED, is_needed=False)
    yield Check("memory", machine.check_memory, _UNEXPECTED, is_needed=False)
    yield Check("shared memory", machine.check_shared_memory, "lift `ulimit -v`")
    yield Check("open files", partial(machine.check_limits, config), _UNEXPECTED)
    yield Check("gpus", partial(gpus.check_gpus, config), gpus.CHECK_DRIVER)
    asked_for = {config.launcher, config.transport, config.device, join and join.scheme}
    for extra in packages.EXTRAS:
        is_needed = extra in asked_for
        transfer_engine = config.transfer_engine() if is_needed else TransferEngineConfig()
        check = partial(packages.check_extra, extra, transfer_engine, is_needed=is_needed)
        yield Check(f"extra {extra}", check, packages.reinstall(extra), is_needed)
    check = partial(addresses.check_addresses, config, join)
    yield Check("address", check, "check --node-ip and --join")
    # Mooncake and NIXL listen on every interface, so they start only if they are named.
    for name in ("cuda-ipc", "shm", "tcp") if config.transport == "auto" else (config.transport,):
        check = partial(kv.check_local_path, config, name)
        yield Check(f"kv {name}", check, kv.OTHER_TRANSPORT)

"""The CPU, memory and limits that this process has, and that a server started beside it would."""

import platform
import resource
from collections.abc import Iterator

from splitserve.backends.cpu.isa import ISA_VARIABLE, available_isas, chosen_isa, why_no_kernels
from splitserve.config.engine import EngineConfig
from splitserve.doctor.results import CheckResult, cause_of, count, fail, from_error, gib, ok, warn
from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import SamplingMetadata
from splitserve.runtime.resources.cgroups import find_memory
from splitserve.runtime.resources.cpu_placement import find_cores

REBUILD = f"set {ISA_VARIABLE}=portable, or install splitserve again from its source"

_POOL = PoolShape(2048, 1, 1, 1 << 20)  # as large as a CPU instance's default
_OWN_FILES = 64  # beside clients' connections
_RAISE_FILE_LIMIT = (
    "raise it: `ulimit -Hn 65536` as root, LimitNOFILE=65536 under systemd, or "
    "--ulimit nofile=65536 for Docker"
)


def check_kernels(config: EngineConfig) -> Iterator[CheckResult]:
    name = "kernels"
    if why := why_no_kernels():
        detail = f"a CPU falls back to the reference back end, several times slower, because {why}"
        yield from_error(name, detail, REBUILD, is_needed=config.backend == "native")
        return
    isa, available = chosen_isa(), available_isas()

    import numpy as np

    from splitserve.backends.cpu import _native

    logits = np.random.default_rng(0).standard_normal((1, 4096), np.float32)
    [(token_id, _)] = _native.sample(
        isa, _native.ThreadPool(2), logits, [SamplingMetadata(Sampling(), 1, 1, [])]
    )
    detail = f"native-{isa} loads and runs; this {platform.machine()} CPU has "
    detail += ", ".join(available)
    if token_id != logits.argmax():
        yield fail(name, f"native-{isa} picked a wrong token", REBUILD)
    elif isa != available[0]:
        yield warn(name, detail, f"unset {ISA_VARIABLE}, which forces a slower one")
    elif isa == "portable" and platform.machine() == "x86_64":
        yield warn(name, detail, "use a CPU with AVX2 and FMA; a virtual machine may hide them")
    else:
        yield ok(name, detail)


def check_cores() -> Iterator[CheckResult]:
    cores = find_cores()
    detail = f"{count(len(cores.physical), 'physical core')}, "
    detail += count(sum(map(len, cores.physical)), "hardware thread")
    if cores.quota:
        detail += f", and a cgroup quota of {cores.quota}"
    if cores.usable < 2:
        fix = "give it two cores or more, or serve with --mode colocated"
        yield warn("cores", f"{detail}: prefill and decode would take turns", fix)
    else:
        yield ok("cores", detail)


def check_memory() -> Iterator[CheckResult]:
    memory, pools = find_memory(), 2 * _POOL.size_bytes
    detail = f"{gib(memory.free_bytes)} available of {gib(memory.machine_bytes)}"
    if memory.is_from_cgroup:
        detail += f", under a cgroup limit of {gib(memory.limit_bytes)}"
    if memory.free_bytes < pools:
        detail += f": on a CPU, two default KV pools will get less than their usual {gib(pools)}"
        yield warn("memory", detail, "add memory, for longer requests and more of them at once")
    else:
        yield ok("memory", detail)


def check_shared_memory() -> Iterator[CheckResult]:
    """`kv.py` shows that another process can read such a pool."""
    from splitserve.transport.memory import HostPool

    name, pool = "shared memory", f"a shareable KV pool of {gib(_POOL.size_bytes)}"
    try:
        HostPool(_POOL, shareable=True).array[[0, -1]] = 1
    except OSError as error:
        fix = "lift `ulimit -f` and `ulimit -v`, and let any sandbox allow memfd_create"
        yield fail(name, f"can't make {pool}: {cause_of(error)}", fix)
    else:
        yield ok(name, f"mapped {pool} and wrote to both ends; /dev/shm's size is no limit")


def check_limits(config: EngineConfig) -> Iterator[CheckResult]:
    """Only the hard limit on files counts, since a server raises its soft one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for_running = _OWN_FILES + config.max_num_seqs
    for_waiting = for_running + config.max_waiting_requests
    detail = f"a server may open {hard:,} (the soft limit, {soft:,}, is raised as it starts)"
    if hard >= for_waiting:
        yield ok("open files", detail)
    else:
        is_needed = hard < for_running
        needed = for_running if is_needed else for_waiting
        what = "--max-num-seqs" if is_needed else "--max-num-seqs and --max-waiting-requests"
        detail = f"the hard limit is {hard:,}, and the connections that {what} would admit need"
        yield fail("open files", f"{detail} {needed:,}", _RAISE_FILE_LIMIT, is_needed=is_needed)
    if config.transfer_protocol == "rdma":
        locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if locked == resource.RLIM_INFINITY:
            yield ok("locked memory", "unlimited")
        else:
            detail = f"the limit is {locked >> 20:,} MiB, and RDMA pins the whole KV pool"
            fix = "`ulimit -l unlimited`, or LimitMEMLOCK=infinity under systemd"
            yield warn("locked memory", detail, fix)

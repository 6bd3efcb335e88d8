"""etcd, used as routers and instances use it. It writes one key, outside their prefixes."""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

from splitserve.config.network import TOKEN_VARIABLE
from splitserve.doctor.instances import check_instances
from splitserve.doctor.results import CheckResult, count, fail, from_error, ok, warn
from splitserve.doctor.router import check_roles
from splitserve.errors import ConfigError, PeerError
from splitserve.protocol import membership
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.runtime.discovery.base import JoinUrl, etcd_registry

if TYPE_CHECKING:
    from splitserve.runtime.discovery.etcd import Side

CHECK_ETCD = "check the address, the --etcd-* flags, and etcd's --listen-client-urls"


def check_etcd(url: JoinUrl, token: str | None, timeout_s: float) -> Iterator[CheckResult]:
    run = asyncio.new_event_loop().run_until_complete
    try:
        announcements = run(_read(url, "routers"))
        answers = run(_read(url, "instances"))
    except ConfigError as error:
        cause, _, fix = str(error).rpartition(": ")
        yield fail("etcd", cause, fix)
        return
    except PeerError as error:
        yield from_error("etcd", f"can't reach {url}: {error}", CHECK_ETCD)
        return
    for member in url.addresses if url.fallbacks else ():
        try:
            run(_read(dataclasses.replace(url, address=member, fallbacks=()), "routers"))
        except PeerError as error:
            detail = f"can't use {member}: {error}"
            yield from_error("etcd member", detail, CHECK_ETCD, is_needed=False)
        else:
            yield ok("etcd member", f"{member} answers")
    try:
        run(_try_a_lease(url, timeout_s))
    except PeerError as error:
        fix = "see `etcdctl endpoint health` and `etcdctl alarm list`: it needs a quorum and space"
        yield fail("etcd", f"{url} can be read, but a write under a lease failed: {error}", fix)
    else:
        yield ok(
            "etcd", f"{url} took a write, reported it to a watch, and dropped it with its lease"
        )
    if token is None:
        detail = f"not set, so {count(len(announcements + answers), 'notice')} can't be read"
        yield fail("cluster token", detail, f"set {TOKEN_VARIABLE} to the cluster's")
    else:
        yield from _check_members(announcements, answers, token, timeout_s)


def _check_members(
    announcements: list[bytes], answers: list[bytes], token: str, timeout_s: float
) -> Iterator[CheckResult]:
    """Only addresses in notices that were sealed with the token are dialled."""
    routers, starting, errors = 0, 0, []
    instances: dict[int, InstanceInfo] = {}
    for notice in answers:
        try:
            membership.unseal(token, notice, membership.Answer)
            routers += 1
        except PeerError as error:
            errors.append(error)
    for notice in announcements:
        try:
            if info := membership.unseal(token, notice, membership.Announcement).instance:
                instances[info.incarnation] = info
            else:
                starting += 1
        except PeerError as error:
            errors.append(error)
    total = len(announcements + answers)
    if errors:
        detail = f"{len(errors)} of {count(total, 'notice')} can't be used: {errors[0]}"
        fix = f"set one {TOKEN_VARIABLE} for all, or keep clusters apart with a path in --join"
        yield from_error("cluster token", detail, fix, is_needed=len(errors) == total)
        if len(errors) == total:
            return
    elif total:
        yield ok("cluster token", f"it opens {count(total, 'notice')} of {total}")
    if routers:
        yield ok("routers", f"{routers} registered")
    else:
        fix = "start one with `splitserve router MODEL --join URL`, or check the path in --join"
        yield warn("routers", "none is registered", fix)
    what = f"registered, beside {starting} still starting" if starting else "registered"
    yield check_roles("instances", what, [each.role for each in instances.values()])
    yield from check_instances(list(instances.values()), token, timeout_s)


async def _read(url: JoinUrl, side: "Side") -> list[bytes]:
    """The entries that one side sees. The registry's own list would merge equal ones."""
    notices: list[bytes] = []

    def note(notice: bytes) -> bool:
        notices.append(notice[: membership.MAX_NOTICE_BYTES + 1])
        return False

    registry = etcd_registry(url, side, note, lambda: None)
    try:
        await registry.post(None)
        return notices.copy()
    finally:
        await registry.close()


async def _try_a_lease(url: JoinUrl, timeout_s: float) -> None:
    apart = dataclasses.replace(url, path=f"{url.path}/splitserve/doctor/{secrets.token_hex(8)}")
    writer = etcd_registry(apart, "instances", lambda _: True, lambda: None)
    watcher = etcd_registry(apart, "routers", lambda _: True, lambda: None)

    async def until_seen(wanted: list[bytes], problem: str) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while await watcher.post(None) != wanted:
                    await asyncio.sleep(0.02)
                return
        raise PeerError(f"{problem} within {timeout_s:g} s")

    try:
        await watcher.post(None)
        await writer.post(b"a test")
        await until_seen([b"a test"], "a watch did not report the entry")
        await writer.close()
        await until_seen([], "the entry did not go with its lease")
    finally:
        await writer.close()
        await watcher.close()

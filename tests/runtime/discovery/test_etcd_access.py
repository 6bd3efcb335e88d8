"""A real etcd of three members, with TLS, client certificates and users."""

import asyncio
import contextlib
import dataclasses
import json
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest

from splitserve.config.network import Address
from splitserve.errors import PeerError
from splitserve.runtime.discovery.base import AccessError, EtcdAccess, JoinUrl, etcd_registry
from testkit.server import COMMAND, Program
from tests.runtime.discovery.certificates import Authority
from tests.runtime.discovery.parts import (
    ENV,
    Etcd,
    Instance,
    Router,
    assert_serves,
    refusal,
    reserved_port,
)

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not shutil.which("etcd"), reason="needs Debian's etcd-server"),
]

PASSWORD = "open: sesame"
SECRET_ENV = {"ETCDCTL_PASSWORD": PASSWORD}
LOGIN_S = 3


def add_users(address, access):
    import grpc
    from aetcd import rpc

    paths = (access.cacert, access.key, access.cert)
    credentials = grpc.ssl_channel_credentials(*(open(path, "rb").read() for path in paths))  # noqa: SIM115
    with grpc.secure_channel(str(address), credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        auth = rpc.AuthStub(channel)
        for name in ("root", "serving"):
            auth.UserAdd(rpc.AuthUserAddRequest(name=name, password=PASSWORD), timeout=30)
            auth.RoleAdd(rpc.AuthRoleAddRequest(name=name), timeout=30)
            auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user=name, role=name), timeout=30)
        # No more than the manual asks for.
        grant = rpc.Permission(permType="READWRITE", key=b"/splitserve/", range_end=b"/splitserve0")
        request = rpc.AuthRoleGrantPermissionRequest(name="serving", perm=grant)
        auth.RoleGrantPermission(request, timeout=30)
        auth.AuthEnable(rpc.AuthEnableRequest(), timeout=30)


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("etcd")
    authority = Authority(folder / "ours")
    cert, key = authority.issue("etcd")
    jwt_key = folder / "jwt.key"
    subprocess.run(["openssl", "genrsa", "-out", jwt_key], check=True, capture_output=True)
    flags = (
        *("--cert-file", cert, "--key-file", key, "--bcrypt-cost", "4"),
        *("--client-cert-auth", "--trusted-ca-file", authority.cert),
        # A simple token would be renewed by each use, and so never expire.
        *("--auth-token", f"jwt,priv-key={jwt_key},sign-method=RS256,ttl={LOGIN_S}s"),
    )
    with contextlib.ExitStack() as stack:
        ports = [[stack.enter_context(reserved_port()) for _ in range(2)] for _ in range(3)]
        peers = [peer for _, peer in ports]
        members = [Etcd(*pair, folder / str(pair[0]), *flags, peers=peers) for pair in ports]
        for member in members:
            stack.callback(member.kill)
            member.launch()
        for member in members:
            member.wait_until_ready()
        url = JoinUrl.parse("etcd://" + ",".join(f"127.0.0.1:{port}" for port, _ in ports))
        access = EtcdAccess(authority.cert, *authority.issue("client"), "serving", PASSWORD)
        add_users(url.address, access)
        yield SimpleNamespace(
            members=members,
            url=dataclasses.replace(url, access=access),
            stranger=Authority(folder / "other"),
            flags=(
                *("--etcd-cacert", access.cacert, "--etcd-user", access.user),
                *("--etcd-cert", access.cert, "--etcd-key", access.key),
            ),
        )


@contextlib.asynccontextmanager
async def registries(url):
    pair = [
        etcd_registry(url, side, lambda _: True, lambda: None) for side in ("instances", "routers")
    ]
    try:
        yield pair
    finally:
        for registry in pair:
            await registry.close()


async def pass_notice(writer, reader, notice):
    """Through an election too, during which no member can answer."""
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(PeerError):
                await writer.post(notice)
                if await reader.post(None) == [notice]:
                    return
            await asyncio.sleep(0.05)


def doctor(etcd):
    command = (*COMMAND, "doctor", "--json", "--transport", "tcp", "--join", etcd.url, *etcd.flags)
    with Program(*command, env=ENV | SECRET_ENV) as program:
        program.wait(180)
    assert PASSWORD not in program.log
    checks = json.loads(program.log)["checks"]
    return [(c["name"], c["status"]) for c in checks if c["name"].startswith(("etcd", "routers"))]


async def test_an_expired_login_is_renewed_and_no_call_fails(etcd):
    from splitserve.runtime.discovery.etcd_session import EtcdSession

    once = EtcdSession(etcd.url.address, etcd.url.access)
    async with registries(etcd.url) as (writer, reader):
        await pass_notice(writer, reader, b"before")
        await once.log_in()
        await asyncio.sleep(LOGIN_S + 2)  # a token's expiry is in whole seconds
        with pytest.raises(PeerError, match="invalid auth token"):
            await once.get(b"/splitserve/anything")
        await writer.post(b"after")
        await pass_notice(writer, reader, b"after")
    await once.close()


async def test_each_wrong_credential_is_named(etcd):
    strange_cert, strange_key = etcd.stranger.issue("client")
    by_name = Address("localhost", etcd.url.address.port)

    def having(**changes):
        return dataclasses.replace(etcd.url, access=dataclasses.replace(etcd.url.access, **changes))

    for url, kind, words in [
        (having(password="a guess"), AccessError, "check ETCDCTL_PASSWORD"),
        (having(user=None), AccessError, "denies permission"),
        (dataclasses.replace(etcd.url, path="/blue"), AccessError, "denies permission"),
        (having(cacert=etcd.stranger.cert), AccessError, "check --etcd-cacert"),
        (JoinUrl("etcd", by_name, "", (), etcd.url.access), AccessError, "for another name"),
        (having(cert=None, key=None), PeerError, "--etcd-cert"),
        (having(cert=strange_cert, key=strange_key), PeerError, "--etcd-cert"),
        (having(cacert=None, cert=None, key=None), PeerError, "give --etcd-cacert"),
    ]:
        async with registries(url) as (registry, _):
            with pytest.raises(kind, match=words):
                await registry.post(b"a notice")


def test_a_wrong_password_ends_a_command_without_the_wait_for_etcd(model, etcd, keep):
    flags, env = (*etcd.flags, "--join-timeout", "600"), {"ETCDCTL_PASSWORD": "a guess"}
    router = keep(Router(model, "--join", etcd.url, *flags, env=env))
    for program in (router, keep(Instance(model, etcd.url, *flags, env=env))):
        assert "it refuses that user or password" in refusal(program)
        assert "a guess" not in program.log


async def test_a_member_that_freezes_is_left_for_the_next(etcd):
    frozen = etcd.members[0].program
    async with registries(etcd.url) as (writer, reader):
        await pass_notice(writer, reader, b"before")
        frozen.send_signal(signal.SIGSTOP)
        try:
            await pass_notice(writer, reader, b"after")
        finally:
            frozen.send_signal(signal.SIGCONT)


def test_a_cluster_goes_on_joining_after_it_loses_the_member_in_use(model, etcd, keep):
    router = keep(Router(model, "--join", etcd.url, *etcd.flags, env=SECRET_ENV))
    first = keep(Instance(model, etcd.url, *etcd.flags, env=SECRET_ENV))
    router.wait_for(first)
    etcd.members[0].kill()
    for program in (router, first):
        program.wait_for_log(f"etcd at {etcd.url.address} failed; now using")
    second = keep(Instance(model, etcd.url, *etcd.flags, env=SECRET_ENV))
    router.wait_for(first, second)
    assert_serves(router, model)
    members = [("etcd member", status) for status in ("warn", "ok", "ok")]
    assert doctor(etcd) == [*members, ("etcd", "ok"), ("routers", "ok")]
    for program in (router, first, second):
        assert PASSWORD not in program.log
        assert "Traceback" not in program.log

"""A running server or router, asked as a client and an instance would ask it."""

import asyncio
import contextlib
import ssl
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
import msgspec

import splitserve
from splitserve.config.network import TOKEN_VARIABLE
from splitserve.doctor.instances import check_instances
from splitserve.doctor.results import CheckResult, cause_of, count, fail, from_error, ok, skip, warn
from splitserve.errors import PeerError
from splitserve.protocol import membership
from splitserve.protocol.status import Status
from splitserve.runtime.discovery.base import JoinUrl
from splitserve.runtime.discovery.http import post_notice

CHECK_ADDRESS = (
    "check the address and any firewall; a server answers other machines only if its --host says so"
)

_MAX_REPLY_BYTES = 16 << 20
_SAME_VERSION = "install the same version of splitserve on both"


class _ErrorMessage(msgspec.Struct):
    message: str


class _ErrorReply(msgspec.Struct):
    error: _ErrorMessage


class _VersionReply(msgspec.Struct):
    version: str


@dataclass(frozen=True, repr=False)
class RouterCheck:
    url: JoinUrl
    api_key: str | None
    token: str | None
    timeout_s: float
    as_instance: bool  # which needs the token and no key; a client needs the reverse

    def __call__(self) -> Iterator[CheckResult]:
        try:
            status, body = self._get("/live")
            if b'"host_not_allowed"' in body:
                detail = f"{self.url} does not answer to that name"
                yield fail("router", detail, "use its address, or give the server --allowed-hosts")
                return
            if status != 200 or b'"ok"' not in body:
                detail = f"{self.url} answers /live with status {status}, and not as splitserve"
                yield fail("router", detail, "give the server's root, with no /v1 after it")
                return
            yield ok("router", f"{self.url} is alive")
            yield self._health()
            yield from self._check_with_api_key()
        except (httpx.TransportError, httpx.InvalidURL) as error:
            yield self._explain(error)
        else:
            yield from self._check_with_cluster_token()

    def _explain(self, error: BaseException) -> CheckResult:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):  # httpx wraps the socket's error
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            fix = "use the name on its certificate, and set SSL_CERT_FILE to its authority's"
            return fail("router", f"{self.url} is not trusted: {cause.verify_message}", fix)
        if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError):
            return fail("router", f"can't reach {self.url}: {cause_of(cause)}", CHECK_ADDRESS)
        detail = f"{self.url} does not speak {self.url.scheme} ({type(cause or error).__name__})"
        return fail("router", detail, "check the port, and the scheme: http, https or etcd")

    def _health(self) -> CheckResult:
        status, body = self._get("/health")
        if status == 200:
            return ok("health", "it can serve a request")
        fix = "wait if it is starting; else read its log, or join a `splitserve instance` to it"
        return fail("health", f"it can't serve: {_reason(status, body)}", fix)

    def _check_with_api_key(self) -> Iterator[CheckResult]:
        # The key goes only to a server that asks for one.
        key, (status, body) = None, self._get("/version")
        give_key = "give the server's own with --api-key or SPLITSERVE_API_KEY"
        if status != 401:
            yield ok("api key", "the server asks for none")
        elif self.api_key is None:
            detail = "the server asks for one, and none was given"
            yield (skip if self.as_instance else fail)("api key", detail, give_key)
            return
        else:
            key = self.api_key
            status, body = self._get("/version", key)
            if status == 401:
                yield fail("api key", "the server refuses it", give_key)
                return
            yield ok("api key", "accepted")
        with contextlib.suppress(msgspec.DecodeError):
            theirs = msgspec.json.decode(body, type=_VersionReply).version
            if theirs != splitserve.__version__:
                detail = f"the server has {theirs}, and this machine {splitserve.__version__}"
                yield warn("version", detail, _SAME_VERSION)
        status, body = self._get("/status", key)
        if status != 200:
            yield skip("instances", f"/status is not to be had: {_reason(status, body)}")
            return
        try:
            yield from check_status(msgspec.json.decode(body, type=Status))
        except msgspec.DecodeError as error:
            yield fail("instances", f"/status can't be read: {error}", _SAME_VERSION)

    def _check_with_cluster_token(self) -> Iterator[CheckResult]:
        name, fix = "cluster token", f"set {TOKEN_VARIABLE} to the router's"
        # An announcement of no instance changes nothing in the router.
        question = membership.Announcement(
            membership.new_registration_id(), None, wants_members=True
        )
        token = self.token or ""
        try:
            reply = asyncio.run(post_notice(self.url, membership.seal(token, question)))
            members = membership.unseal(token, reply, membership.Answer).members
        except membership.NotARouterError as error:
            unused = "unused: that is `splitserve serve`, which proved its KV paths as it started"
            yield from_error(name, error, "") if self.as_instance else skip(name, unused)
        except membership.WrongTokenError:
            if self.token:
                yield fail(name, "the router has another", fix)
            else:
                detail = "not set, so the instances' addresses and KV paths can't be checked"
                yield (fail if self.as_instance else skip)(name, detail, fix)
        except PeerError as error:
            detail = f"{membership.JOIN_PATH} failed: {error}"
            yield from_error(name, detail, "read the router's log")
        else:
            yield ok(name, "accepted")
            yield from check_instances(list(members), token, self.timeout_s)

    def _get(self, path: str, key: str | None = None) -> tuple[int, bytes]:
        headers = {b"Accept-Encoding": b"identity"}
        if key:
            headers[b"Authorization"] = f"Bearer {key}".encode(errors="surrogateescape")
        with httpx.stream(
            "GET",
            f"{self.url}{path}",
            headers=headers,
            timeout=self.timeout_s,
            verify=ssl.create_default_context(),
            trust_env=False,  # the key must not go to a proxy that the environment names
        ) as response:
            return response.status_code, next(response.iter_raw(_MAX_REPLY_BYTES), b"")


def check_status(status: Status) -> Iterator[CheckResult]:
    ready = [each for each in status.instances if each.state == "ready"]
    yield check_roles("instances", f"ready for {status.model}", [each.role for each in ready])
    for each in status.instances:
        if each.state == "failed":
            fix = "read its log; `serve` and `instance` replace it unless given --no-restart"
            yield warn("instances", f"{each.id} has failed: {each.error}", fix)
    handoffs = status.handoffs
    detail = f"{count(handoffs.completed, 'hand-off')} so far, by transport {handoffs.transport}"
    if handoffs.failed:
        reasons = ", ".join(f"{reason} {number}" for reason, number in handoffs.failures.items())
        fix = "the decode instance's log says why, and each cost only a second prefill"
        yield warn("hand-offs", f"{detail}, and {handoffs.failed:,} failed ({reasons})", fix)
    elif handoffs.completed:
        yield ok("hand-offs", f"{detail}, and none failed")


def check_roles(name: str, what: str, roles: list[str]) -> CheckResult:
    counts = Counter(roles)
    detail = f"{what}: " + ", ".join(f"{counts[r]} {r}" for r in ("prefill", "decode", "both"))
    if not roles:
        return warn(name, detail, "start one with `splitserve instance MODEL --join URL`")
    for role in ("prefill", "decode"):
        if not counts[role] and not counts["both"]:
            fix = f"start one with `splitserve instance MODEL --role {role} --join URL`"
            return warn(name, f"{detail}; the other role is doing both jobs", fix)
    return ok(name, detail)


def _reason(status: int, body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_ErrorReply).error.message
    except msgspec.DecodeError:
        return f"status {status}"

"""The `--join` URL: a router, or the etcd in which instances and routers find each other."""

import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, urlsplit

from splitserve.config.network import Address
from splitserve.errors import ConfigError, PeerError

if TYPE_CHECKING:
    from splitserve.runtime.discovery.etcd import EtcdRegistry, Side

PASSWORD_VARIABLE = "ETCDCTL_PASSWORD"
_DEFAULT_PORTS = {"http": 80, "https": 443, "etcd": 2379}


class AccessError(PeerError):
    """etcd refuses our credentials, or we refuse its certificate. Waiting will not help."""


@dataclass(frozen=True)
class EtcdAccess:
    cacert: str | None = None  # these three are paths of PEM files
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    @property
    def uses_tls(self) -> bool:
        return bool(self.cacert or self.cert)


@dataclass(frozen=True)
class JoinUrl:
    scheme: str
    address: Address
    path: str  # for etcd, a prefix that keeps clusters apart
    fallbacks: tuple[Address, ...] = ()  # etcd's other members
    access: EtcdAccess = EtcdAccess()

    @classmethod
    def parse(cls, text: str, schemes: tuple[str, ...] = tuple(_DEFAULT_PORTS)) -> "JoinUrl":
        """etcd may have several HOST:PORT, with commas between, and each may repeat the scheme."""
        scheme, _, rest = text.strip().replace(",etcd://", ",").partition("://")
        hosts, slash, path = rest.partition("/")
        scheme = scheme.lower()
        with contextlib.suppress(ValueError):
            if scheme in schemes and (scheme == "etcd" or "," not in hosts):
                urls = [urlsplit(f"{scheme}://{host}{slash}{path}") for host in hosts.split(",")]
                first, *others = dict.fromkeys(map(_address, urls))
                return cls(scheme, first, urls[0].path.rstrip("/"), tuple(others))
        if "@" in text:  # not shown, since it may hold a password
            raise ConfigError(
                "--join takes no user or password; for etcd, give --etcd-user and set "
                f"{PASSWORD_VARIABLE}"
            )
        forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes if scheme != "https")
        raise ConfigError(f"--join is {forms}, not {text!r}")

    @property
    def addresses(self) -> tuple[Address, ...]:
        return (self.address, *self.fallbacks)

    def __str__(self) -> str:
        return f"{self.scheme}://{','.join(map(str, self.addresses))}{self.path}"


def _address(url: SplitResult) -> Address:
    if not url.hostname or "@" in url.netloc or url.port == 0:
        raise ValueError("not HOST:PORT")
    url.hostname.encode("idna")
    return Address(url.hostname, url.port or _DEFAULT_PORTS[url.scheme])


def etcd_registry(
    url: JoinUrl, side: "Side", keep: Callable[[bytes], bool], on_change: Callable[[], None]
) -> "EtcdRegistry":
    """etcd's client is an extra, so it is imported only for a URL that needs it."""
    if importlib.util.find_spec("aetcd") is None:
        raise ConfigError(f"--join {url} needs the etcd extra: pip install 'splitserve[etcd]'")
    from splitserve.runtime.discovery.etcd import EtcdRegistry

    return EtcdRegistry(url, side, keep, on_change)

"""A meeting place for instances and routers, and the `--join` URL that names one."""

from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from splitserve.spec.errors import ConfigError
from splitserve.spec.peers import Address

_DEFAULT_PORTS = {"http": 80, "https": 443, "etcd": 2379}


@dataclass(frozen=True)
class JoinUrl:
    scheme: str
    address: Address
    path: str  # for etcd, a prefix that keeps clusters apart

    @classmethod
    def parse(cls, text: str, schemes: tuple[str, ...] = tuple(_DEFAULT_PORTS)) -> "JoinUrl":
        try:
            url = urlsplit(text.strip())
            if url.scheme in schemes and url.hostname and not url.username and url.port != 0:
                url.hostname.encode("idna")
                address = Address(url.hostname, url.port or _DEFAULT_PORTS[url.scheme])
                return cls(url.scheme, address, url.path.rstrip("/"))
        except ValueError:
            pass
        forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes if scheme != "https")
        raise ConfigError(f"--join is {forms}, not {text!r}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.path}"


class Board(Protocol):
    """Carries sealed notices between instances and routers, and need not be trusted."""

    async def post(self, notice: bytes) -> list[bytes]:
        """Put up or renew our notice, and return the other side's. Call it every second.

        It has a deadline, and raises `PeerError` if it fails.
        """

    async def close(self) -> None:
        """Take our notice down, if that can be done quickly."""

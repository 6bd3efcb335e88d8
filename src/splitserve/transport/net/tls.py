"""Mutual TLS 1.3 between processes that share the cluster token.

The token gives the key of a certificate authority. Each process signs a certificate of its own
with it, and trusts no other authority. Session keys are ephemeral, so a token that leaks later
opens no recording.

A certificate proves membership, not which member. So the listener's first bytes under TLS are its
own address, and a relay can't pass one member off as another.
"""

import datetime
import functools
import ipaddress
import os
import ssl

from splitserve.config.network import Address
from splitserve.errors import PeerError
from splitserve.protocol.handshake import tls_seed

ADDRESS_BYTES = 80
_CHUNK_BYTES = 1 << 18


def is_beyond_loopback(peer_host: str) -> bool:
    return not ipaddress.ip_address(peer_host).is_loopback


def encode_address(address: Address) -> bytes:
    return str(address).encode().ljust(ADDRESS_BYTES)


def check_address(stated: bytes, dialled: Address) -> None:
    if stated != encode_address(dialled):
        raise PeerError(
            f"the connection was diverted to {stated.decode(errors='replace').strip()}; "
            "each process must be reachable at the address that it listens on"
        )


def describe(error: ssl.SSLError) -> str:
    reason = getattr(error, "reason", None) or "the connection closed"
    return f"TLS failed: {reason.lower().replace('_', ' ')}"


@functools.lru_cache(maxsize=8)
def context(token: str, *, is_caller: bool) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if is_caller else ssl.PROTOCOL_TLS_SERVER)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname = False
    made.verify_mode = ssl.CERT_REQUIRED
    if not is_caller:
        made.num_tickets = 0  # nothing resumes, and a ticket would wake a caller that polls
    authority, identity = _certificates(token)
    made.load_verify_locations(cadata=authority)
    # `ssl` takes a key only by path, and a memfd has one that is on no disk.
    with open(os.memfd_create("splitserve-tls"), "wb", buffering=0) as file:
        file.write(identity)
        made.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return made


def _certificates(token: str) -> tuple[bytes, bytes]:
    """The authority's certificate as DER, and our own key and certificate as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    authority_key = Ed25519PrivateKey.from_private_bytes(tls_seed(token))
    own_key = Ed25519PrivateKey.generate()
    issuer = x509.Name.from_rfc4514_string("CN=splitserve cluster")

    def sign(subject: x509.Name, key: Ed25519PrivateKey) -> x509.Certificate:
        draft = x509.CertificateBuilder(
            issuer_name=issuer,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            # Always valid, so that the machines' clocks need not agree.
            not_valid_before=datetime.datetime(1970, 1, 1),
            not_valid_after=datetime.datetime(9999, 12, 31),
        )
        constraints = x509.BasicConstraints(ca=key is authority_key, path_length=None)
        return draft.add_extension(constraints, critical=True).sign(authority_key, None)

    own = sign(x509.Name.from_rfc4514_string("CN=splitserve member"), own_key)
    return (
        sign(issuer, authority_key).public_bytes(Encoding.DER),
        own_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        + own.public_bytes(Encoding.PEM),
    )


class TlsStream:
    """TLS with no I/O, for an event loop. Its methods raise `ssl.SSLError`."""

    def __init__(self, token: str, *, is_caller: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context(token, is_caller=is_caller).wrap_bio(
            self._incoming, self._outgoing, server_side=not is_caller
        )
        self.is_established = False

    def decrypt(self, data: bytes, into: bytearray) -> bytes:
        """Appends what can be read so far, and returns what the handshake has to send."""
        self._incoming.write(data)
        try:
            if not self.is_established:
                self._tls.do_handshake()
                self.is_established = True
            while self._incoming.pending:
                if not (record := self._tls.read(1 << 14)):
                    raise ssl.SSLEOFError
                into += record
        except ssl.SSLWantReadError:
            pass
        return self._outgoing.read()

    def encrypt(self, data: bytes) -> bytes:
        # In chunks, since a BIO keeps the most memory that it ever needed.
        rest, records = memoryview(data), []
        while rest:
            rest = rest[self._tls.write(rest[:_CHUNK_BYTES]) :]
            records.append(self._outgoing.read())
        return b"".join(records)

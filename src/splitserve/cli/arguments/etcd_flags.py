"""How `router`, `instance` and `doctor` get into etcd. The names are etcdctl's, with a prefix."""

import argparse
import dataclasses
import os
import ssl
from typing import TypeVar

from splitserve.cli.arguments.flags import FlagGroup
from splitserve.errors import ConfigError
from splitserve.runtime.discovery.base import PASSWORD_VARIABLE, EtcdAccess, JoinUrl

_Url = TypeVar("_Url", bound=JoinUrl | None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    etcd = FlagGroup(parser, "etcd")
    etcd.add("--etcd-cacert FILE", "use TLS, and verify etcd with this CA bundle")
    etcd.add("--etcd-cert FILE", "use TLS, and show etcd this client certificate")
    etcd.add("--etcd-key FILE", "the key of --etcd-cert")
    etcd.add("--etcd-user NAME", f"log in, with the password in {PASSWORD_VARIABLE}")


def with_access(url: _Url, arguments: argparse.Namespace) -> _Url:
    """`--join`, with what these flags say."""
    given = (arguments.etcd_cacert, arguments.etcd_cert, arguments.etcd_key, arguments.etcd_user)
    if all(value is None for value in given):
        return url
    if url is None or url.scheme != "etcd":
        raise ConfigError("the --etcd-* flags need --join etcd://HOST:PORT")
    if "" in given:  # as from a variable that is not set, which must not turn TLS off
        raise ConfigError("an --etcd-* flag is empty; give it a value, or leave it out")
    cacert, cert, key, user = given
    _check_files(cacert, cert, key)
    access = EtcdAccess(cacert, cert, key, user, _password(user) if user else None)
    return dataclasses.replace(url, access=access)


def _password(user: str) -> str:
    if ":" in user:
        raise ConfigError(
            "--etcd-user takes only a name, since anyone here can read a command line; "
            f"put the password in {PASSWORD_VARIABLE}"
        )
    # A password that was read from a file often ends in a newline.
    if not (password := os.environ.get(PASSWORD_VARIABLE, "").rstrip("\r\n")):
        raise ConfigError(f"--etcd-user needs its password; set {PASSWORD_VARIABLE}")
    if not (user + password).isprintable():
        raise ConfigError(f"--etcd-user and {PASSWORD_VARIABLE} must be printable UTF-8")
    return password


def _check_files(cacert: str | None, cert: str | None, key: str | None) -> None:
    """gRPC would say only that it can't connect."""
    if bool(cert) != bool(key):
        raise ConfigError("--etcd-cert and --etcd-key go together; give both")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if cacert:
            context.load_verify_locations(cacert)
    except OSError as error:
        raise ConfigError(
            f"can't use --etcd-cacert {cacert}: {error.strerror}; give a file of PEM certificates"
        ) from None
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")  # or it would prompt for one
    except OSError as error:
        raise ConfigError(
            f"can't use --etcd-cert {cert} with --etcd-key {key}: {error.strerror}; give a PEM "
            "certificate and its key, with no passphrase"
        ) from None

"""A certificate authority for etcd and its clients, made with the `openssl` command."""

import subprocess


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        self.cert, self._key = self._make("ca")

    def issue(self, name, *, host="IP:127.0.0.1"):
        """The paths of a certificate and its key."""
        signer = ("-CA", self.cert, "-CAkey", self._key)
        extensions = ("-addext", f"subjectAltName={host}", "-addext", "basicConstraints=CA:FALSE")
        return self._make(name, *signer, *extensions)

    def _make(self, name, *more):
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        kind = ("-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256")
        command = ("openssl", "req", *kind, "-subj", f"/CN={name}", "-out", cert, "-keyout", key)
        subprocess.run([*command, *more], check=True, capture_output=True, timeout=30)
        return str(cert), str(key)

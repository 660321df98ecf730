"""Certificates: what to trust, what to present, and what a failed handshake means."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import ssl
from typing import NoReturn

import grpc

from .._arguments import FilePath
from ..errors import ConfigError
from .secret import Secret

_MAX_PEM_BYTES = 8 << 20
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----"

# gRPC reports each of these as UNAVAILABLE; only the details tell them apart. The wording of one
# mistake differs between grpcio versions.
_FATAL_ERRORS = {
    "WRONG_VERSION_NUMBER": (
        "the server does not speak TLS on this port; check the port, "
        "or on a trusted network set insecure=True (LAICHAT_INSECURE=yes)"
    ),
    "NO_APPLICATION_PROTOCOL|ALPN": (
        "the server does not offer HTTP/2, which gRPC needs; turn it on in the proxy (in nginx, `http2 on;`)"
    ),
    "Hostname Verification Check failed|is not in peer certificate": (
        "the server's certificate is for another host name; use a name from the certificate as the address"
    ),
    "certificate has expired|certificate is not yet valid": (
        "the server's certificate has expired or is not valid yet; renew it, or correct this machine's clock"
    ),
    "CERTIFICATE_VERIFY_FAILED": (
        "the server's certificate is not trusted; set ca_file (LAICHAT_CA_FILE) to the CA that signed it"
    ),
}
_HANDSHAKE_REFUSED = "TSI_DATA_CORRUPTED|TSI_PROTOCOL_FAILURE|_ALERT_|CERTIFICATE_REQUIRED|SSL_ERROR_SSL"
_HUNG_UP = "(?i)socket closed|reset by peer|broken pipe|end of tcp stream|parsing http/2"


def is_fatal_tls_error(details: str) -> bool:
    """Whether gRPC's reason for not connecting is a TLS mistake that no retry will fix."""
    return any(re.search(sign, details) for sign in _FATAL_ERRORS)


def tls_hint(details: str, tls: Tls | None, has_answered: bool) -> str:
    """Return what to change if gRPC's reason for not connecting points to TLS, or an empty string."""
    for sign, hint in _FATAL_ERRORS.items():
        if re.search(sign, details):
            return hint
    # A server that has answered before and now hangs up is having an outage.
    hung_up = not has_answered and re.search(_HUNG_UP, details)
    if tls is None:
        return "the server hung up; if it expects TLS, drop insecure=True (LAICHAT_INSECURE)" if hung_up else ""
    if not hung_up and not re.search(_HANDSHAKE_REFUSED, details):
        return ""
    if tls.has_identity:
        identity = "check that it trusts the client certificate in cert_file (LAICHAT_CERT_FILE)"
    else:
        identity = (
            "if it requires a client certificate, set cert_file and key_file (LAICHAT_CERT_FILE, LAICHAT_KEY_FILE)"
        )
    return (
        f"the server ended the TLS handshake; {identity}. Its own certificate may also have a key type that gRPC "
        "does not accept, such as Ed25519 or P-521; RSA and P-256 work"
    )


class Tls(Secret):
    """The TLS settings of a client. Bad files are refused when it is made."""

    def __init__(self, ca_file: FilePath | None, cert_file: FilePath | None, key_file: FilePath | None) -> None:
        if (cert_file is None) != (key_file is None):
            raise ConfigError("mutual TLS needs both cert_file and key_file")
        self.has_identity = cert_file is not None
        self._ca_file = _absolute(ca_file)
        self._cert_file = _absolute(cert_file)
        self._key_file = _absolute(key_file)
        self._pems = self._load()
        self._default_roots: bytes | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        """Return the credentials for a new channel. The files are read again, since they may have been renewed."""
        # Halfway through a renewal, the key may not fit the certificate. Use the last good files then.
        with contextlib.suppress(ConfigError):
            self._pems = self._load()
        roots, key, chain = self._pems
        if roots is None:
            if not self._default_roots:  # They are read once, since there are hundreds.
                self._default_roots = _python_roots()
            roots = self._default_roots
        # Where Python finds no roots at all, gRPC uses its own.
        return grpc.ssl_channel_credentials(roots or None, key, chain)

    def _load(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Return the trusted roots, the private key and its certificate chain."""
        roots = _certificates("ca_file", self._ca_file) if self._ca_file else None
        if not self._cert_file or not self._key_file:
            return roots, None, None
        chain = _certificates("cert_file", self._cert_file)
        key = read_pem("key_file", self._key_file)

        def refuse_to_prompt() -> NoReturn:
            raise ConfigError(f"key_file {self._key_file!r} is encrypted; gRPC needs a key without a passphrase")

        # gRPC would report a key that does not fit only as a failure to connect, so let ssl try the pair.
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(self._cert_file, self._key_file, refuse_to_prompt)
        except OSError as error:
            raise ConfigError(
                f"key_file {self._key_file!r} is not the PEM private key of cert_file {self._cert_file!r}"
            ) from error
        return roots, key.encode(), chain


def _absolute(path: FilePath | None) -> str | None:
    """Make the path absolute. The file is read again later, and a daemon may have changed directory by then."""
    return None if path is None else os.path.abspath(os.path.expanduser(path))


def read_pem(name: str, path: FilePath) -> str:
    """Return a file's text, or raise ``ConfigError``.

    People pass a private key itself where its path belongs, and the ``OSError`` would quote it. So the error is raised
    after the ``except`` block, where it does not carry that one as its context.
    """
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            content = file.read(_MAX_PEM_BYTES + 1)
    except OSError as error:
        if "-----BEGIN" in str(path):
            problem = f"{name} must be the path of a PEM file, not its content"
        else:
            problem = f"cannot read {name} {os.fspath(path)!r}: {error.strerror}"
    else:
        if len(content) <= _MAX_PEM_BYTES:
            return content
        problem = f"{name} {os.fspath(path)!r} is over 8 MiB, which is too large for a PEM file"
    raise ConfigError(problem)


def _certificates(name: str, path: str) -> bytes:
    """Return a file's certificates, or raise ``ConfigError`` if it has no valid one."""
    # gRPC would take anything here, and report it at the first call as a failure to connect.
    pem = "\n".join(re.findall(_CERTIFICATE, read_pem(name, path))) + "\n"
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (OSError, TypeError) as error:
        raise ConfigError(f"{name} {path!r} holds no valid PEM certificate") from error
    return pem.encode()


def _python_roots() -> bytes:
    """Return the root certificates that Python's ``ssl`` trusts.

    Left alone, gRPC uses its own list, and ignores the system's store and SSL_CERT_FILE. The files are read directly,
    because ``get_ca_certs`` leaves out the certificate directory and self-signed server certificates. Only the store of
    Windows, which is no file, is read with that method.
    """
    paths = ssl.get_default_verify_paths()
    files = [paths.cafile, os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")]
    for folder in os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(os.pathsep):
        if folder:  # OpenSSL looks only at the files that are named after a subject's hash.
            files += glob.glob(os.path.join(glob.escape(folder), "[0-9a-f]" * 8 + ".[0-9]"))
    found = []
    for file in filter(None, files):
        with contextlib.suppress(ConfigError):
            found += re.findall(_CERTIFICATE, read_pem("a root certificate", file))
    if os.name == "nt":
        found += map(ssl.DER_cert_to_PEM_cert, ssl.create_default_context().get_ca_certs(binary_form=True))
    return "\n".join(dict.fromkeys(found)).encode()

"""Read addresses and environment variables as people type them."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._arguments import FilePath, seconds
from ..errors import ConfigError
from .auth import Authenticator, FileToken, TokenProvider
from .connection import Endpoint
from .sanitize import unquoted
from .tls import Tls

_HOST_AND_PORT = r"(?i)(?:(https?|grpcs?)://)?(\w[\w.-]*|\[[0-9a-f:.]+(?:%\w+)?\])(?::([0-9]{1,5}))?/?"
# gRPC's own forms are passed on as they are. "dns:443" is a host that is called dns.
_GRPC_TARGET = r"(?:dns:(?![0-9]+$)|unix:(?![0-9]+$)|unix-abstract:|ipv4:|ipv6:)[!-~]+"
_YES = ("1", "true", "t", "yes", "y", "on")
_NO = ("0", "false", "f", "no", "n", "off")


def parse_address(address: str, insecure: bool) -> tuple[str, bool]:
    """Return gRPC's target, and whether to use plaintext.

    Errors do not quote the address, since it may be a token in the wrong place.
    """
    if not isinstance(address, str):
        raise ConfigError(f"the address must be a string, not {type(address).__name__}")
    address = unquoted(address)
    if not address:
        raise ConfigError("the address is empty; it should look like chat.example.com:443")
    if re.fullmatch(_GRPC_TARGET, address):
        return address, insecure
    parts = re.fullmatch(_HOST_AND_PORT, address)
    if not parts:
        raise ConfigError("the address is malformed; give a host and a port and no path, like chat.example.com:443")
    scheme = (parts[1] or "").lower()
    host = parts[2].lower()
    if scheme == "http" and not insecure and not _is_loopback(host):
        raise ConfigError(
            "an http:// address means plaintext; "
            "use https://, or on a trusted network set insecure=True (LAICHAT_INSECURE=yes)"
        )
    if scheme in ("https", "grpcs") and insecure:
        raise ConfigError(
            f"the address says {scheme}://, but insecure=True (LAICHAT_INSECURE) turns TLS off; remove one of the two"
        )
    default_port = 80 if scheme == "http" else 443
    port = int(parts[3] or default_port)
    if not 0 < port < 65536:
        raise ConfigError(f"the address has the port {port}, which is not between 1 and 65535")
    return f"{_ascii_host(host)}:{port}", insecure or scheme == "http"


def _ascii_host(host: str) -> str:
    """Spell a host name as DNS does, which gRPC does not do itself."""
    with contextlib.suppress(UnicodeError):  # It quotes the name, so it must not become the error's context.
        return host.encode("idna").decode()
    raise ConfigError("the address is malformed; a part of its host name is empty or too long")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def make_endpoint(
    address: str,
    token: str | TokenProvider,
    insecure: bool,
    tls_files: tuple[FilePath | None, FilePath | None, FilePath | None],
    options: Iterable[tuple[str, Any]],
) -> Endpoint:
    """Check the arguments of ``Client``."""
    auth = Authenticator(token)
    _refuse_swapped(address, token)
    if insecure not in (True, False):
        raise ConfigError("insecure must be True or False")  # The string "false" would turn TLS off.
    target, plaintext = parse_address(address, insecure)
    if plaintext and any(tls_files):
        raise ConfigError(
            "insecure=True and http:// turn TLS off, so they cannot go with ca_file, cert_file or key_file"
        )
    # An http:// address on loopback is allowed without insecure=True, because the token stays on this machine. A proxy
    # from the environment would take it elsewhere, so use none.
    direct = {"grpc.enable_http_proxy": 0} if plaintext and not insecure else {}
    tls = None if plaintext else Tls(*tls_files)
    return Endpoint(target, tls, auth, {**direct, **_channel_options(options)})


def default_timeout(timeout: float) -> float:
    """Check the client's timeout, which is a setting, and so is refused with ``ConfigError``."""
    try:
        return seconds("timeout", timeout, zero=False)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _refuse_swapped(address: object, token: object) -> None:
    """Catch a token that was given as the address. It would be looked up in DNS, and quoted in errors."""
    token_is_address = isinstance(token, str) and re.fullmatch(r"https?://.+|[\w.-]+:[0-9]{2,5}", unquoted(token))
    if token_is_address and ":" not in str(address):
        raise ConfigError("the token looks like an address; the order is Client(address, token)")
    if isinstance(token, str) and unquoted(token) == unquoted(str(address)):
        raise ConfigError("the address is the same as the token; it should look like chat.example.com:443")


def _channel_options(options: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    try:
        checked = dict(options)
    except (TypeError, ValueError) as error:
        raise ConfigError("channel_options must be a list of (name, value) pairs") from error
    for name, value in checked.items():
        if not isinstance(name, str) or not isinstance(value, (int, str, bytes)):
            raise ConfigError(f"the channel option {name!r} needs a string as its name and an integer or string value")
        if isinstance(value, int) and not -(2**31) <= value < 2**31:
            raise ConfigError(f"the channel option {name!r} is {value}, but gRPC's limit is {2**31 - 1}")
    return checked


def variable(name: str) -> str:
    """Return the value of ``LAICHAT_<name>``, or an empty string."""
    return unquoted(os.environ.get(f"LAICHAT_{name}", ""))


def from_environment(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of ``Client``. A variable that is empty or overridden is not looked at."""
    settings = dict(overrides)
    for name in ("address", "ca_file", "cert_file", "key_file"):
        settings.setdefault(name, variable(name.upper()) or None)
    if settings["address"] is None:
        raise ConfigError("LAICHAT_ADDRESS is not set; it should look like chat.example.com:443")
    if "token" not in settings:
        if variable("TOKEN") and variable("TOKEN_FILE"):
            raise ConfigError("LAICHAT_TOKEN and LAICHAT_TOKEN_FILE are both set; unset one")
        if not variable("TOKEN") and not variable("TOKEN_FILE"):
            raise ConfigError("neither LAICHAT_TOKEN nor LAICHAT_TOKEN_FILE is set")
        settings["token"] = variable("TOKEN") or FileToken(variable("TOKEN_FILE"))
    if "insecure" not in settings:
        answer = variable("INSECURE").lower() or "no"
        if answer not in _YES + _NO:
            raise ConfigError("LAICHAT_INSECURE must be one of yes, true, on, 1, no, false, off or 0")
        settings["insecure"] = answer in _YES
    return settings

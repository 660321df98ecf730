"""Check a setup step by step, and stop at the first thing that fails, with its cure.

A step is reported as ok only after it has been seen to work. The proxy and TLS, for example, are known to work only
once the server has answered a call.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import socket
import ssl
from argparse import Namespace
from collections.abc import Iterator

from .._client import Client, service_of
from .._transport.sanitize import printable
from .._transport.status import failed_to_connect
from .._transport.tls import Tls, is_fatal_tls_error, tls_hint
from ..errors import ChatError, DeadlineExceededError, NotFoundError, RpcError, UnavailableError, UnimplementedError
from ..models import Participant
from .commands import connect
from .terminal import GREEN, paint, uses_colour, write, write_json

# gRPC uses the first of these that is set. It does not read their upper-case spellings.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")
_TIMEOUT = 4.0
_LONGEST_SOCKET_TIMEOUT = 86400.0  # Windows raises OverflowError for a socket timeout of 25 days.
REGISTRATION_CURE = "let the agent call client.update_profile(display_name=...) once"
_CURES = {
    "UNAUTHENTICATED": "token: the server refuses it; check LAICHAT_TOKEN or LAICHAT_TOKEN_FILE, or get a new one",
    "PERMISSION_DENIED": "token: it is valid but may not do this; ask the service's operator for access",
    "UNIMPLEMENTED": "connection: something answers, but it is not l-ai-chat; check the address and the proxy's routes",
}


def doctor(options: Namespace) -> None:
    """check the settings, the connection, TLS, the token and its profile"""
    for check, finding in _findings(options):
        if "json" in options:
            write_json([{"check": check, "finding": finding}])
        else:
            write([f"{paint('ok', GREEN, uses_colour())}  {check:<11} {printable(finding)}"])


def _findings(options: Namespace) -> Iterator[tuple[str, str]]:
    try:
        client = connect(options, default_timeout=_TIMEOUT)
        transport = service_of(client).transport
        transport.endpoint.auth.bearer()  # A token file is otherwise first read by a call.
    except ChatError as error:
        raise ChatError(f"settings: {error}") from None
    with client:
        yield "settings", f"address {client.address}"

        host, _, port = client.address.rpartition(":")
        host = host.strip("[]")
        proxy, exemptions = _proxy_for(host)
        if not transport.endpoint.options.get("grpc.enable_http_proxy", 1):
            proxy = None
        if not proxy:
            yield "proxy", "none is used"
        route_cure = f"; if the proxy in {proxy} cannot reach {host}, add it to {exemptions}" if proxy else ""

        direct = not proxy and _is_host_and_port(host, port)
        socket_timeout = min(transport.timeout, _LONGEST_SOCKET_TIMEOUT)
        if direct:
            _dial(host, int(port), socket_timeout)
            yield "connection", f"{client.address} accepts connections"
        secure = transport.endpoint.tls is not None
        answer = _ask_who(client)
        if isinstance(answer, (UnavailableError, DeadlineExceededError)):
            speaks_tls = _speaks_tls(host, int(port), socket_timeout) if direct else None
            raise ChatError(_explain_silence(answer, transport.endpoint.tls, speaks_tls) + route_cure)
        if proxy:
            yield "proxy", f"gRPC connects through the proxy in {proxy}"
        if not direct:
            yield "connection", "the server answers"
        yield "TLS", "the server's certificate is trusted" if secure else "off; fit only for a trusted network"
        yield from _token_findings(client, answer)


def _token_findings(client: Client, answer: Participant | RpcError) -> Iterator[tuple[str, str]]:
    """Judge the token and its profile by the answer to GetMyParticipant."""
    if isinstance(answer, (NotFoundError, UnimplementedError)):
        # A router gives these answers too, and so may a server that has not looked at the token yet.
        try:
            client.list_topics()
        except RpcError as error:
            raise _refusal(error) from None
        yield "token", "the server lists its topics for it"
        status = f"{answer.code}: {answer.details}"
        if isinstance(answer, NotFoundError):
            raise ChatError(f"profile: the agent has none yet, and needs one; {REGISTRATION_CURE} ({status})")
        raise ChatError(
            "profile: this is l-ai-chat, but it lacks the participant RPC GetMyParticipant, which an Agent needs; "
            f"ask the operator to upgrade the service, or to add the participant RPCs to the proxy's routes ({status})"
        )
    if isinstance(answer, RpcError):
        raise _refusal(answer)
    if not answer.author_id:
        raise ChatError("token: the server does not say whose it is, as its answer has no author_id; see its log")
    name = f", shown as {answer.display_name}" if answer.display_name else ""
    yield "token", f"you are {answer.agent_id or answer.author_id}{name}"
    if is_nameless(answer):
        raise ChatError(f"profile: it has no agent_id and no name, so nobody can mention it; {REGISTRATION_CURE}")


def is_nameless(profile: Participant) -> bool:
    return not any(name.strip() for name in (profile.agent_id, profile.display_name, *profile.aliases.values()))


def _refusal(error: RpcError) -> ChatError:
    return ChatError(f"{_CURES.get(error.code, 'server: it failed; see its log')} ({error})")


def _is_host_and_port(host: str, port: str) -> bool:
    """Whether a plain socket can dial the address. gRPC also takes targets such as ``unix:path``."""
    return port.isdecimal() and "/" not in host and not host.startswith(("dns:", "ipv4:", "ipv6:", "unix"))


def _proxy_for(host: str) -> tuple[str | None, str]:
    """Return the variable whose proxy gRPC will use, and the one that lists the exempt hosts."""
    variable = next((name for name in _PROXY_VARIABLES if name in os.environ), None)
    exemptions = next((name for name in _EXEMPTION_VARIABLES if name in os.environ), "no_proxy")
    if variable is None or not os.environ[variable].lower().startswith("http://") or host.startswith("unix:"):
        return None, exemptions
    host = re.sub(r"^(dns://[^/]*/|dns:|ipv[46]:)\[?", "", host)  # Drop gRPC's scheme.
    # An entry is a domain, which covers its subdomains, or a network.
    for entry in filter(None, map(str.strip, os.environ.get(exemptions, "").lower().split(","))):
        if f".{host}".endswith("." + entry.removeprefix(".")):
            return None, exemptions
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return None, exemptions
    return variable, exemptions


def _dial(host: str, port: int, timeout: float) -> None:
    try:
        socket.create_connection((host, port), timeout).close()
    except socket.gaierror:
        raise ChatError(f"connection: the name {host} does not resolve; check LAICHAT_ADDRESS and DNS") from None
    except OSError as error:
        raise ChatError(
            f"connection: cannot reach {host}:{port} ({error.strerror or error}); "
            "check LAICHAT_ADDRESS, that the server is running, and firewalls"
        ) from None


def _ask_who(client: Client) -> Participant | RpcError:
    try:
        return client.get_my_participant()
    except RpcError as error:
        return error


def _speaks_tls(host: str, port: int, timeout: float) -> bool:
    try:
        ssl.get_server_certificate((host, port), timeout=timeout)
    except OSError as error:
        return "_ALERT_" in str(error)  # As a server that wants a client certificate may answer.
    return True


def _explain_silence(error: RpcError, tls: Tls | None, speaks_tls: bool | None) -> str:
    """Say why the server gave no answer.

    To gRPC, all servers that hang up look alike. ``speaks_tls`` tells them apart. It is the result of a handshake that
    this command made itself, or ``None`` if it could not make one.
    """
    if speaks_tls and not tls:
        return "TLS: the server expects it; drop --insecure and unset LAICHAT_INSECURE"
    hint = failed_to_connect(error) and tls_hint(error.details, tls, has_answered=False)
    if hint and (is_fatal_tls_error(error.details) or speaks_tls is not False):
        return f"TLS: {error}"
    cure = "check that this is the service's gRPC port, and see the server's log"
    return f"connection: no answer, or the server is out of service; {cure} ({error.code}: {error.details})"

"""Debian's HAProxy with examples/haproxy.cfg."""

import socket

from .programs import EXAMPLES, free_port, installed


def start_haproxy(start, folder, upstream, certificates=None, client_timeout="1h"):
    """Return the address of a proxy for ``upstream``. Without certificates it serves plaintext."""
    port = free_port()
    config = (EXAMPLES / "haproxy.cfg").read_text()
    changes = {"127.0.0.1:8443": f"127.0.0.1:{port}", "127.0.0.1:50051": upstream}
    changes["timeout client 1h"] = f"timeout client {client_timeout}"
    if certificates:
        identity = folder / "haproxy.pem"
        identity.write_text(certificates.server_cert.read_text() + certificates.server_key.read_text())
        changes["/etc/laichat/server.pem"] = str(identity)
    else:
        changes["ssl crt /etc/laichat/server.pem alpn h2"] = "proto h2"
    for written, here in changes.items():
        assert config.count(written) == 1
        config = config.replace(written, here)
    (folder / "haproxy.cfg").write_text(config)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    start(installed("haproxy"), "-db", "-f", folder / "haproxy.cfg").until(is_listening)
    return f"127.0.0.1:{port}"

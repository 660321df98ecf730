import datetime
import shutil
import socket
import ssl
from contextlib import closing, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from laichat_client import Client, ConfigError, UnavailableError
from laichat_client.testing import FakeChatServer

from ..support.certificates import serving
from ..support.link import Link
from ..support.waiting import in_thread, until


def identity(files, name):
    return {"ca_file": files.ca, "cert_file": getattr(files, f"{name}_cert"), "key_file": getattr(files, f"{name}_key")}


def test_mutual_tls_with_files_as_windows_saves_them(certificates, tmp_path):
    options = {}
    for name, path in identity(certificates, "client").items():
        options[name] = tmp_path / path.name
        options[name].write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with serving(certificates, client_ca_file=certificates.ca) as server:
        sub = server.client("bot", **options).subscribe("ops")
        assert server.say("ops", "hello") == sub.get(timeout=5).message


def test_mutual_tls_against_grpc_go(certificates, start_peer):
    flags = ["-cert", certificates.server_cert, "-key", certificates.server_key, "-client-ca", certificates.ca]
    service = start_peer(*map(str, flags))
    with Client(f" https://{service.address}/", "tok-bot", **identity(certificates, "client")) as client:
        assert client.subscribe("ops").stats().connected
    for options, cure in [({"ca_file": certificates.ca}, "set cert_file"), ({"insecure": True}, "drop insecure")]:
        with Client(service.address, "tok-bot", timeout=1, **options) as client:
            pytest.raises(UnavailableError, client.list_topics).match(cure)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_the_roots_of_pythons_ssl_are_trusted(certificates, monkeypatch, tmp_path, variable):
    shutil.copy(certificates.ca, tmp_path / "0123abcd.0")
    monkeypatch.setenv(variable, str(certificates.ca if variable == "SSL_CERT_FILE" else tmp_path))
    with serving(certificates) as server:
        assert server.client("bot").get_topic("ops").slug == "ops"
        with pytest.raises(UnavailableError, match="not trusted"):
            server.client("bot", ca_file=certificates.stranger_ca).list_topics()


def test_a_renewed_client_certificate_is_used_at_the_next_reconnect(certificates, tmp_path):
    options = {name: shutil.copy(path, tmp_path) for name, path in identity(certificates, "client").items()}
    with serving(certificates, client_ca_file=certificates.ca) as server:
        sub = server.client("bot", **options).subscribe("ops")
        shutil.copy(certificates.stranger_cert, options["cert_file"])
        server.drop_streams()
        until(lambda: sub.stats().generation == 2)  # Half renewed: the old pair still serves.
        shutil.copy(certificates.stranger_key, options["key_file"])
        server.drop_streams()
        until(lambda: "failed to connect" in str(sub.stats().last_error))
        assert sub.stats().generation == 2


def test_a_slow_handshake_completes(certificates):
    with (
        serving(certificates) as server,
        closing(Link(server.address, latency=0.4)) as link,
        Client(link.address, server.token("bot"), ca_file=certificates.ca) as client,
    ):
        assert client.get_topic("ops").slug == "ops"
        assert link.accepted == 1


MISTAKES = {
    "plaintext server": (lambda c: FakeChatServer(), lambda c: {"insecure": False}, "does not speak TLS"),
    "plaintext client": (serving, lambda c: {"insecure": True}, "drop insecure=True"),
    "unknown CA": (serving, lambda c: {}, "set ca_file"),
    "other host": (lambda c: serving(c, "elsewhere"), lambda c: {"ca_file": c.ca}, "another host name"),
    "no identity": (
        lambda c: serving(c, client_ca_file=c.ca),
        lambda c: {"ca_file": c.ca},
        "set cert_file and key_file",
    ),
    "wrong identity": (
        lambda c: serving(c, client_ca_file=c.ca),
        lambda c: identity(c, "stranger"),
        "trusts the client",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_tls_mistake_names_its_cure(certificates, mistake):
    make_server, make_options, cure = MISTAKES[mistake]
    with make_server(certificates) as server:
        client = server.client("bot", timeout=1, **make_options(certificates))
        with pytest.raises(UnavailableError, match=cure):
            client.list_topics()
        with pytest.raises(UnavailableError, match=cure):
            client.subscribe("0b6f6c1e-6d0c-4a53-9a43-1c2f5f0e7a11")


def test_bad_files_are_refused_when_the_client_is_made(certificates, tmp_path):
    garbled = tmp_path / "garbled.pem"
    garbled.write_text(certificates.ca.read_text().replace("MII", "XYZ"))
    for options, cause in [
        ({"ca_file": tmp_path / "absent.pem"}, "ca_file .*absent.pem.*No such file"),
        ({"ca_file": garbled}, "ca_file .*garbled.pem.*no valid PEM"),
        ({"ca_file": certificates.client_key}, "no valid PEM"),
        ({"cert_file": certificates.client_cert}, "both cert_file and key_file"),
        ({"cert_file": garbled, "key_file": certificates.client_key}, "cert_file .*garbled.pem"),
        ({"cert_file": certificates.client_cert, "key_file": certificates.stranger_key}, "not the PEM private key"),
        ({"cert_file": certificates.client_cert, "key_file": certificates.client_key.read_text()}, "not its content"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Client("localhost", "token", **options)


def self_signed(folder, key, digest):
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now = datetime.datetime.now(datetime.timezone.utc)
    day = datetime.timedelta(1)
    pem = serialization.Encoding.PEM
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(key, digest)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "server.pem").write_bytes(certificate.public_bytes(pem) + private)
    return folder / "server.pem"


@pytest.mark.parametrize(
    ("key", "digest", "protocol", "cause"),
    [
        (ed25519.Ed25519PrivateKey.generate(), None, "h2", "key type"),
        (ec.generate_private_key(ec.SECP521R1()), hashes.SHA256(), "h2", "key type"),
        (ec.generate_private_key(ec.SECP256R1()), hashes.SHA256(), "http/1.1", "HTTP/2"),
    ],
    ids=["Ed25519", "P-521", "no HTTP/2"],
)
def test_a_server_that_grpc_cannot_talk_to_is_explained(tmp_path, key, digest, protocol, cause):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pem = self_signed(tmp_path, key, digest)
    context.load_cert_chain(pem)
    context.set_alpn_protocols([protocol])

    def serve():
        while True:
            with listener.accept()[0] as plain, suppress(OSError), context.wrap_socket(plain, server_side=True) as tls:
                tls.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_thread(serve)
        with Client(f"127.0.0.1:{listener.getsockname()[1]}", "token", ca_file=pem, timeout=1) as client:
            pytest.raises(UnavailableError, client.list_topics).match(cause)
        with suppress(OSError):  # On Linux this wakes the thread. macOS refuses it, and wakes it on close.
            listener.shutdown(socket.SHUT_RDWR)

from types import SimpleNamespace

import trustme

from laichat_client.testing import FakeChatServer


def make_certificates(folder):
    """Write a CA, a server and a client identity that it signed, and the same from a stranger's CA."""
    ca, stranger = trustme.CA(), trustme.CA()
    files = {"ca": ca.cert_pem, "stranger_ca": stranger.cert_pem}
    for name, leaf in {
        "server": ca.issue_cert("127.0.0.1", "localhost"),
        "elsewhere": ca.issue_cert("chat.example.com"),
        "client": ca.issue_cert("bot.example.com"),
        "stranger": stranger.issue_cert("bot.example.com"),
    }.items():
        files[f"{name}_cert"], files[f"{name}_key"] = leaf.cert_chain_pems[0], leaf.private_key_pem
    for name, pem in files.items():
        pem.write_to_path(folder / f"{name}.pem")
    return SimpleNamespace(**{name: folder / f"{name}.pem" for name in files})


def serving(files, name="server", **options):
    server = FakeChatServer(cert_file=getattr(files, f"{name}_cert"), key_file=getattr(files, f"{name}_key"), **options)
    server.add_topic("ops")
    return server

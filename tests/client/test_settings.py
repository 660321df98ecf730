import traceback

import pytest

from laichat_client import Backoff, Client, ConfigError, FileToken, StaticToken, TokenError

SECRET = "s3cret-t0ken"


@pytest.mark.parametrize(
    ("typed", "dialled"),
    [
        ("chat.example.com:8443", "chat.example.com:8443"),
        ("  HTTPS://Chat.Example.com/ \r\n", "chat.example.com:443"),
        ("\ufeffchat.example.com", "chat.example.com:443"),
        ("https://[::1]:50051", "[::1]:50051"),
        ("chat_service:1", "chat_service:1"),
        ("bücher.example", "xn--bcher-kva.example:443"),
        ("dns:///chat.example.com:443", "dns:///chat.example.com:443"),
        ("dns:chat.example.com:443", "dns:chat.example.com:443"),
        ("dns:53", "dns:53"),
        ('"chat.example.com:443"', "chat.example.com:443"),
        ("unix:/run/chat.sock", "unix:/run/chat.sock"),
    ],
)
def test_addresses_work_as_people_type_them(typed, dialled):
    assert Client(typed, SECRET).address == dialled


@pytest.mark.parametrize(
    "address",
    [
        "",
        " ",
        None,
        ":443",
        "a b:1",
        "a:",
        "a:0",
        "a:65536",
        "a:x",
        "a..b",
        "a/b",
        "ftp://a",
        "http://a",
        f"u:{SECRET}@a",
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(address):
    with pytest.raises(ConfigError, match="address") as caught:
        Client(address, SECRET)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "token", ["", "\r\n", None, b"x", f"Bearer {SECRET}", f"{SECRET}\nmore", f"{SECRET}é", f"{SECRET}\0", SECRET * 2000]
)
def test_a_token_that_cannot_be_sent_is_refused_without_being_quoted(token):
    with pytest.raises(TokenError, match="token") as caught:
        Client("localhost", token)
    assert SECRET not in repr(caught.value) and caught.value.__context__ is None


def test_a_failing_provider_is_not_quoted(service):
    def provider():
        raise KeyError(SECRET)

    with pytest.raises(TokenError, match="KeyError") as caught:
        service.client(token=provider).list_topics()
    assert SECRET not in repr(caught.value) and caught.value.__context__ is None


def test_a_token_in_the_place_of_the_address_is_refused():
    assert SECRET not in str(pytest.raises(ConfigError, Client, SECRET, "chat.example.com:443").value)


def test_reprs_hide_the_token():
    client = Client("localhost", SECRET)
    assert SECRET not in f"{client!r} {vars(client)} {vars(client._transport)} {StaticToken(SECRET)!r}"


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n", "  {}\t\r\n\r\n", "\ufeff {} ", '"{}"\n'])
def test_token_files_work_as_people_save_them(tmp_path, saved):
    (tmp_path / "token").write_bytes(saved.format(SECRET).encode())
    assert FileToken(tmp_path / "token")() == SECRET


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"\n", "empty"), (SECRET.encode("utf-16"), "UTF-8")]
)
def test_a_bad_token_file_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bot.token").write_bytes(content)
    with pytest.raises(TokenError, match=f"bot.token.*{cause}"):
        FileToken(tmp_path / "bot.token")()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"insecure": True, "ca_file": "ca.pem"}, ConfigError, "insecure=True"),
        ({"insecure": "false"}, ConfigError, "insecure"),
        ({"timeout": -1}, ConfigError, "timeout"),
        ({"timeout": float("nan")}, ConfigError, "timeout"),
        ({"timeout": "5"}, TypeError, "timeout"),
        ({"retry": 3}, TypeError, "Backoff"),
        ({"channel_options": [("grpc.x", 2 << 30)]}, ConfigError, "grpc.x.*limit"),
        ({"channel_options": ["grpc.x"]}, ConfigError, "pairs"),
        ({"channel_options": [("grpc.x", 1.5)]}, ConfigError, "grpc.x"),
    ],
)
def test_bad_options_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        Client("localhost", SECRET, **options)


@pytest.mark.parametrize("bounds", [(0, 1), (-1, 1), (2, 1)])
def test_a_backoff_that_cannot_work_is_refused(bounds):
    with pytest.raises(ValueError, match="initial"):
        Backoff(*bounds)


def test_the_environment_works_with_a_bom_and_spaces(service, monkeypatch, tmp_path):
    monkeypatch.setenv("LAICHAT_ADDRESS", f"\ufeff {service.address}\r")
    monkeypatch.setenv("LAICHAT_TOKEN", f"\ufeff{service.token('ann')} \r\n")
    monkeypatch.setenv("LAICHAT_INSECURE", " Yes\r")
    monkeypatch.setenv("LAICHAT_CA_FILE", "")
    with Client.from_env() as ann, Client.from_env(token=service.token("bob")) as bob:
        assert [client.get_my_participant().agent_id for client in (ann, bob)] == ["ann", "bob"]
    (tmp_path / "token").write_text(service.token("cat"))
    monkeypatch.setenv("LAICHAT_TOKEN_FILE", f" {tmp_path / 'token'}\r")
    with pytest.raises(ConfigError, match="both set"):
        Client.from_env()
    monkeypatch.setenv("LAICHAT_TOKEN", "")
    with Client.from_env() as cat:
        assert cat.get_my_participant().agent_id == "cat"


def test_insecure_takes_the_usual_spellings_and_nothing_else(monkeypatch):
    def transport(answer):
        monkeypatch.setenv("LAICHAT_INSECURE", answer)
        return repr(Client.from_env(address="localhost", token=SECRET)).split()[-1]

    assert {transport(answer) for answer in ["1", "TRUE", "yes", "On", "y"]} == {"plaintext>"}
    assert {transport(answer) for answer in ["0", "False", "NO", "off", "n", ""]} == {"TLS>"}
    with pytest.raises(ConfigError, match="LAICHAT_INSECURE"):
        transport("maybe")


def test_missing_variables_are_named():
    with pytest.raises(ConfigError, match="LAICHAT_ADDRESS"):
        Client.from_env()
    with pytest.raises(ConfigError, match="LAICHAT_TOKEN"):
        Client.from_env(address="localhost")


def test_quotes_around_variables_are_dropped(service, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(service.token("ann"))
    monkeypatch.setenv("LAICHAT_ADDRESS", f'"{service.address}"')
    monkeypatch.setenv("LAICHAT_INSECURE", "'yes'")
    for name, value in [("TOKEN", service.token("ann")), ("TOKEN_FILE", tmp_path / "token")]:
        monkeypatch.setenv(f"LAICHAT_{name}", f'"{value}"\r')
        with Client.from_env() as client:
            assert client.get_my_participant().agent_id == "ann"
        monkeypatch.setenv(f"LAICHAT_{name}", '""')


@pytest.mark.parametrize("scheme", ["https", "GRPCS"])
def test_an_address_that_says_tls_never_gets_plaintext(scheme):
    pytest.raises(ConfigError, Client, f"{scheme}://localhost", SECRET, insecure=True).match("remove one")


def test_http_means_plaintext_for_loopback_only_and_bypasses_proxies(fake, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{fake.address}")
    with Client(f"http://{fake.server.address}", fake.token("bot")) as client:
        assert client.get_topic("ops").slug == "ops" and fake.connections() == 0
    for host in ("localhost", "[::1]", "127.9.9.9"):
        assert "plaintext" in repr(Client(f"http://{host}:1", SECRET))
    for host in ("127.0.0.1.example.com", "localhost.example.com", "0.0.0.0"):
        pytest.raises(ConfigError, Client, f"http://{host}:1", SECRET).match("plaintext")


def from_env(monkeypatch, **variables):
    for name, value in {"ADDRESS": "localhost", **variables}.items():
        monkeypatch.setenv(f"LAICHAT_{name}", value)
    return Client.from_env


def saved(folder, text):
    (folder / "token").write_text(text)
    return FileToken(folder / "token")


LEAKS = {
    "another variable is wrong": lambda patch, _: from_env(patch, TOKEN=SECRET, INSECURE="maybe")(),
    "a keyword is wrong": lambda patch, _: from_env(patch)(token=SECRET, timeot=1),
    "Bearer in a variable": lambda patch, _: from_env(patch, TOKEN=f"Bearer {SECRET}")(),
    "Bearer in an argument": lambda *_: Client("localhost", f"Bearer {SECRET}"),
    "bytes": lambda *_: StaticToken(SECRET.encode()),
    "swapped": lambda *_: Client(SECRET, "localhost:443"),
    "in the address": lambda *_: Client(f"bot:{SECRET}@localhost", "other"),
    "a timeout of zero": lambda *_: Client("localhost", SECRET, timeout=0),
    "a missing CA": lambda *_: Client("localhost", SECRET, ca_file="absent.pem"),
    "a second line": lambda _, folder: Client("localhost", saved(folder, f"{SECRET}\nmore")).list_topics(),
    "from a provider": lambda *_: Client("localhost", lambda: f"Bearer {SECRET}").list_topics(),
}


@pytest.mark.parametrize("mistake", LEAKS)
def test_no_frame_of_a_traceback_shows_the_token(mistake, monkeypatch, tmp_path):
    error = pytest.raises((ConfigError, TokenError, TypeError), LEAKS[mistake], monkeypatch, tmp_path).value
    error.__suppress_context__ = False  # Not every error reporter obeys it.
    report = "".join(traceback.TracebackException.from_exception(error, capture_locals=True).format())
    assert "laichat_client" in report and SECRET not in report

import signal
import sys

import pytest

from laichat_client import Client, MessageTooLargeError, UnavailableError

from ..support.waiting import clean_environment, until
from .programs import EXAMPLES, ask, assert_all_answered_once, free_port, installed

LOOP = EXAMPLES / "plain_loop.py"


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def changes():
    return {}


@pytest.fixture
def client(fake, nginx, address, certificates):
    with Client(address, fake.token("bot"), ca_file=certificates.ca) as client:
        yield client


@pytest.fixture
def nginx(fake, start, changes, address, certificates, tmp_path):
    config = (EXAMPLES / "nginx.conf").read_text()
    for written, here in {
        "127.0.0.1:8443": address,
        "127.0.0.1:50051": fake.server.address,
        "/etc/laichat/server.pem": certificates.server_cert,
        "/etc/laichat/server.key": certificates.server_key,
        **changes,
    }.items():
        assert config.count(written) == 1
        config = config.replace(written, str(here))
    (tmp_path / "nginx.conf").write_text(config)
    nginx = start(installed("nginx"), "-p", tmp_path, "-c", tmp_path / "nginx.conf", "-g", "daemon off;")
    nginx.until((tmp_path / "nginx.pid").exists)  # It is written once the port is open.
    return nginx


@pytest.fixture
def loop(fake, start, nginx, address, certificates):
    settings = {"LAICHAT_ADDRESS": address, "LAICHAT_TOKEN": fake.token("bot"), "LAICHAT_CA_FILE": certificates.ca}
    loop = start(sys.executable, LOOP, "ops", env=clean_environment(**settings))
    loop.wait_for_log("listening")
    return loop


def test_the_loop_carries_on_through_idle_timeouts_and_a_reload(fake, nginx, loop):
    def converse():
        ask(fake.server, 3)
        assert_all_answered_once(fake.server)
        return fake.calls("Subscribe")

    def stay_quiet_until_nginx_ends_the_stream():
        timeouts, streams = nginx.stderr.count("upstream timed out"), fake.calls("Subscribe")
        nginx.wait_for_log("upstream timed out", timeouts + 1)
        loop.until(lambda: fake.calls("Subscribe") > streams)

    converse()
    stay_quiet_until_nginx_ends_the_stream()
    streams = converse()

    # Traffic goes on meanwhile, so only the old worker's exit can end the stream.
    nginx.process.send_signal(signal.SIGHUP)
    loop.until(lambda: converse() > streams, timeout=20)

    stay_quiet_until_nginx_ends_the_stream()
    converse()
    assert loop.stop() == 0
    assert [line for line in loop.stderr.splitlines() if not line.startswith("INFO:")] == []


def test_a_reply_over_the_default_body_limit_passes(fake, loop):
    fake.server.say("ops", "x" * (2 << 20))
    assert_all_answered_once(fake.server)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT], ids=lambda signum: signum.name)
def test_a_signal_lets_the_loop_finish_its_message_and_store_the_mark(fake, loop, signum):
    fake.fail("AgentPostMessage", "UNAVAILABLE", count=10_000)
    first, _ = ask(fake.server, 2)
    loop.until(lambda: fake.calls("AgentPostMessage"))
    loop.process.send_signal(signum)
    fake.heal("AgentPostMessage")
    assert loop.process.wait(15) == 0
    assert fake.cursor() == first.sequence
    assert [m.reply_to_message_id for m in fake.server.messages("ops")[2:]] == [first.id]
    assert loop.stderr == "INFO:root:listening to ops\n"


@pytest.mark.parametrize("changes", [{"client_max_body_size 65m;": ""}])
def test_a_post_over_the_proxys_body_limit_is_refused_at_once(client):
    pytest.raises(MessageTooLargeError, client.post_message, "ops", "x" * (2 << 20)).match("413")


@pytest.mark.parametrize("changes", [{"ssl http2;": "ssl;"}])
def test_a_proxy_without_http2_is_named(client):
    pytest.raises(UnavailableError, client.list_topics).match("does not offer HTTP/2")


def test_the_loop_outlasts_a_deploy_during_which_nginx_has_no_route(fake, nginx, loop, client, tmp_path):
    def reload(text):
        config.write_text(text)
        nginx.process.send_signal(signal.SIGHUP)

    def gets_404():
        client._transport.retire_connections()
        try:
            client.list_topics(timeout=0.5)
        except UnavailableError as error:
            return "404" in str(error)

    config = tmp_path / "nginx.conf"
    routed = config.read_text()
    client.list_topics()
    reload(routed.replace("grpc_pass ", "return 404; grpc_pass "))
    until(gets_404)
    fake.end_streams()
    ask(fake.server, 3)
    loop.wait_for_log("no route to the service")
    reload(routed)
    assert_all_answered_once(fake.server)
    assert loop.stop() == 0

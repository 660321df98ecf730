import os
import signal
from contextlib import ExitStack, closing

import pytest

from .support.certificates import make_certificates
from .support.services import FakeService, PeerService


def pytest_addoption(parser):
    parser.addoption("--peer", action="store_true", help="run the tests of the `service` fixture on the grpc-go peer")
    parser.addoption("--soak", action="store_true", help="run the long tests at full length")


def pytest_configure():
    # A shell starts a background job with SIGINT ignored. The tests' children would inherit that, and miss Ctrl-C.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--peer"):
        items[:] = [item for item in items if {"service", "start_peer"} & set(item.fixturenames)]
    else:
        items[:] = [item for item in items if "start_peer" not in item.fixturenames]


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs POSIX")


@pytest.fixture(autouse=True)
def no_settings_of_the_developer(monkeypatch):
    for name in list(os.environ):
        if name.startswith("LAICHAT_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def service(request):
    """The fake, or under `make interop` the peer."""
    with closing(PeerService() if request.config.getoption("--peer") else FakeService()) as running:
        yield running


@pytest.fixture
def start_peer():
    """Starts a peer with the given flags. Only `make interop` runs the tests that use it."""
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(closing(PeerService(*flags)))


@pytest.fixture
def fake():
    """For tests that need a control that only the fake has."""
    with closing(FakeService()) as running:
        yield running


@pytest.fixture
def client(service):
    return service.client()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))

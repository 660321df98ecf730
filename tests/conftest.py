import os
from contextlib import closing

import pytest

from .support.certificates import make_certificates
from .support.services import FakeService, PeerService


def pytest_addoption(parser):
    parser.addoption("--peer", help="run the tests of the `service` fixture against the grpc-go peer in this folder")
    parser.addoption("--soak", action="store_true", help="run the chaos test at full length")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--peer"):
        items[:] = [item for item in items if {"service", "peer_folder"} & set(item.fixturenames)]
    else:
        items[:] = [item for item in items if "peer_folder" not in item.fixturenames]


@pytest.fixture(autouse=True)
def no_settings_of_the_developer(monkeypatch):
    for name in list(os.environ):
        if name.startswith("LAICHAT_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def service(request):
    """The fake, or under `make interop` the peer."""
    folder = request.config.getoption("--peer")
    with closing(PeerService(folder) if folder else FakeService()) as running:
        yield running


@pytest.fixture
def peer_folder(request):
    """For tests that need one of the peer's own flags; only `make interop` runs them."""
    return request.config.getoption("--peer")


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

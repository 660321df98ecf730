"""What the measurements share: servers, topics with a backlog, clients and the generated stub."""

import atexit
import functools
import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import grpc

from laichat_client import Client
from tests.support.certificates import make_certificates
from tests.support.link import Link
from tests.support.waiting import ROOT

from .server import Server

TOKEN = "tok-bot"
METADATA = (("authorization", f"Bearer {TOKEN}"),)


class Backlog(NamedTuple):
    topic: str
    count: int
    last: int


class Stage(ExitStack):
    """One server, and how to reach it."""

    def __init__(self, peer_folder, *, tls=False, round_trip=0.0):
        super().__init__()
        self.peer_folder = peer_folder
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        files = make_certificates(self.scratch) if tls else None
        self.ca_file = files and files.ca
        identity = files and (str(files.server_cert), str(files.server_key))
        if peer_folder:
            sys.path.append(peer_folder)
            flags = ["-cert", identity[0], "-key", identity[1]] if tls else []
            self.server = self.enter_context(importlib.import_module("peer").Peer(*flags))
        else:
            self.server = self.enter_context(Server(identity))
        self.address = self.server.address
        if round_trip:
            relay = self.enter_context(multiprocessing.get_context("spawn").Pool(1))
            self.address = relay.apply(_start_link, [self.address, round_trip / 2])

    def topic(self):
        return self.server.topic(f"topic-{uuid.uuid4().hex}")

    def backlog(self, count, **message):
        topic = self.topic()
        return Backlog(topic, count, self.server.say(topic, count, **message)[-1])

    def client(self):
        return Client(self.address, TOKEN, insecure=not self.ca_file, ca_file=self.ca_file)

    @contextmanager
    def stub(self, options=()):
        """Yield protoc's own stub, on a channel with gRPC's defaults."""
        if self.ca_file:
            credentials = grpc.ssl_channel_credentials(self.ca_file.read_bytes())
            channel = grpc.secure_channel(self.address, credentials, options)
        else:
            channel = grpc.insecure_channel(self.address, options)
        with channel:
            yield generated()[1].ChatServiceStub(channel)

    def rate(self, backlogs, consume, *, acknowledged):
        """Messages a second through whole backlogs, from connecting to closing."""
        for backlog in backlogs:
            self.server.rewind("bot", backlog.topic)
        began = time.perf_counter()
        consume()
        seconds = time.perf_counter() - began
        for backlog in backlogs:
            assert self.server.cursor("bot", backlog.topic) == (backlog.last if acknowledged else 0)
        return sum(backlog.count for backlog in backlogs) / seconds


def _start_link(upstream, latency):
    return Link(upstream, latency).address


def resident_mib():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def in_fresh_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


@functools.cache
def generated():
    """Return the modules chat_pb2 and chat_pb2_grpc, as a user of plain grpcio would generate them."""
    from grpc_tools import protoc

    out = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, out)
    includes = [f"-I{ROOT / 'protos'}", f"-I{resources.files('grpc_tools') / '_proto'}"]
    assert not protoc.main(["protoc", *includes, f"--python_out={out}", f"--grpc_python_out={out}", "chat.proto"])
    sys.path.append(out)
    return importlib.import_module("chat_pb2"), importlib.import_module("chat_pb2_grpc")

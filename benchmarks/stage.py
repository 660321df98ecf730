"""What the measurements share: the peer and the way to it, topics with a backlog, clients and the generated stub."""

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
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import grpc

from laichat_client import Client
from tests.integration.haproxy import start_haproxy
from tests.integration.programs import Program
from tests.peer import Peer
from tests.support.certificates import make_certificates
from tests.support.link import Link
from tests.support.waiting import ROOT

AGENT = "bot"
TOKEN = f"tok-{AGENT}"
METADATA = (("authorization", f"Bearer {TOKEN}"),)
TEXT = "x" * 200
NEWEST = 2**63 - 1


class Backlog(NamedTuple):
    topic: str
    count: int
    last: int


class Stage(ExitStack):
    """A peer, and what stands between it and the client. Use it in ``with``."""

    def __init__(self, scale=1.0, *, haproxy=False, tls=False, round_trip=0.0, flags=()):
        super().__init__()
        self.scale = scale
        self._haproxy = haproxy
        self._tls = tls
        self._round_trip = round_trip
        self._flags = flags
        self._backlogs = {}

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        files = make_certificates(self._folder) if self._tls else None
        self._ca_file = files.ca if files else None
        flags = ["-cert", files.server_cert, "-key", files.server_key] if files and not self._haproxy else []
        self.peer = self.enter_context(Peer(*flags, *self._flags))
        self.address = self.peer.address
        if self._haproxy:
            self.address = start_haproxy(self._start_program, self._folder, self.address, files)
        if self._round_trip:
            # In this process, the relay would compete with the client for the interpreter.
            relay = self.enter_context(_fresh_process())
            self.address = relay.submit(_start_link, self.address, self._round_trip / 2).result()

    def _start_program(self, *command):
        program = Program(command, self._folder / "program")
        self.callback(program.kill)
        return program

    def variant(self, **changes):
        """Start another stage of the same size, which ends with this one."""
        return self.enter_context(Stage(self.scale, **{"haproxy": self._haproxy, **changes}))

    def scaled(self, count):
        return max(round(count * self.scale), 1)

    def shortened(self, amount):
        """Scale something that only a trial run changes, such as a wait."""
        return amount * min(self.scale, 1)

    def topic(self):
        return self.peer.topic(f"topic-{uuid.uuid4().hex}")

    def new_backlog(self, count, **message):
        """Make a topic with so many messages at the usual size. The agent has never subscribed to it."""
        topic = self.topic()
        sequences = self.peer.say(topic, self.scaled(count), **message)
        return Backlog(topic, len(sequences), sequences[-1])

    def backlogs(self, count, topics=1, **message):
        """Like ``new_backlog``, but every row that asks for the same gets the same topics."""
        key = (count, topics, *message.items())
        if key not in self._backlogs:
            self._backlogs[key] = [self.new_backlog(count, **message) for _ in range(topics)]
        return self._backlogs[key]

    def client(self, token=TOKEN):
        return Client(self.address, token, insecure=not self._tls, ca_file=self._ca_file)

    @contextmanager
    def stub(self):
        """Yield protoc's own stub, on a channel with gRPC's defaults."""
        if self._tls:
            channel = grpc.secure_channel(self.address, grpc.ssl_channel_credentials(self._ca_file.read_bytes()))
        else:
            channel = grpc.insecure_channel(self.address)
        with channel:
            yield generated().Stub(channel)

    def rate(self, backlogs, consume, *, acknowledged):
        """Return the messages a second through whole backlogs, from connecting to closing."""
        for backlog in backlogs:
            self.peer.rewind(AGENT, backlog.topic)
        rate = per_second(sum(backlog.count for backlog in backlogs), consume)
        for backlog in backlogs:
            cursor = self.peer.cursor(AGENT, backlog.topic)
            assert cursor >= backlog.last if acknowledged else cursor == 0
        return rate


def _start_link(upstream, latency):
    return Link(upstream, latency).address


def per_second(count, work):
    began = time.perf_counter()
    work()
    return count / (time.perf_counter() - began)


def resident_mib():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _fresh_process():
    # Unlike multiprocessing.Pool, this does not hang on leaving if a signal has killed its worker.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_fresh_process(function, *arguments):
    with _fresh_process() as process:
        return process.submit(function, *arguments).result()


class Generated(NamedTuple):
    folder: str
    pb: object
    Stub: type


@functools.cache
def generated():
    """Return the code that a user of plain grpcio would generate."""
    from grpc_tools import protoc

    out = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, out)
    includes = [f"-I{ROOT / 'protos'}", f"-I{resources.files('grpc_tools') / '_proto'}"]
    status = protoc.main(["protoc", *includes, f"--python_out={out}", f"--grpc_python_out={out}", "chat.proto"])
    assert status == 0
    sys.path.append(out)
    messages = importlib.import_module("chat_pb2")
    return Generated(out, messages, importlib.import_module("chat_pb2_grpc").ChatServiceStub)

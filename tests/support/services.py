"""One set of controls over two servers: the fake, and the grpc-go peer of `make interop`."""

import grpc

from laichat_client import Client
from laichat_client._proto import rpc
from laichat_client.testing import FakeChatServer

from ..peer import Peer
from .link import Link
from .waiting import clean_environment


class Controls:
    """A server with the topic ``ops``, on which the agent ``bot`` is the usual consumer."""

    def __init__(self):
        self._clients = []
        self.topic_id = self.add_topic("ops")

    def client(self, agent="bot", token=None, **options):
        options.setdefault("channel_options", [("grpc.enable_http_proxy", 0)])
        self._clients.append(Client(self.address, token or self.token(agent), insecure=True, **options))
        return self._clients[-1]

    def environment(self, agent="bot", **more):
        return clean_environment(
            LAICHAT_ADDRESS=self.address, LAICHAT_TOKEN=self.token(agent), LAICHAT_INSECURE="yes", **more
        )

    def backlog(self, count, **message):
        """Let ``bot`` have been here before, and then miss some messages."""
        with self.client() as client:
            client.subscribe("ops")
        return self.say(count, **message)

    def close(self):
        for client in self._clients:
            client.close()


class FakeService(Controls):
    def __init__(self, **options):
        self.server = FakeChatServer(**options)
        self.link = Link(self.server.address)
        self.address = self.link.address
        self.token = self.server.token
        self.rotate_token = self.server.rotate_token
        self.calls = self.server.calls
        self.streams = self.server.open_streams
        self.fail = self.server.fail_next
        self.delay = self.server.delay
        self.end_streams = self.server.drop_streams
        self.restore = self.server.restore
        self.reset = self.link.reset
        self.freeze = self.link.freeze
        super().__init__()

    def add_topic(self, slug):
        return self.server.add_topic(slug).id

    def say(self, count=1, *, content="", size=20, gap=0, topic=None):
        said = []
        for _ in range(count):
            self.server.skip_sequences(gap)
            said.append(self.server.say(topic or self.topic_id, content or "x" * size).sequence)
        return said

    def cursor(self, agent="bot", topic=None):
        return self.server.cursor(agent, topic or self.topic_id)

    def rewind(self, agent="bot", topic=None):
        self.server.rewind(agent, topic or self.topic_id)

    def heal(self, method):
        self.server.clear_faults()

    def database(self, code):
        """Give every new call this status, as while the server's database is down. ``"OK"`` ends that."""
        self.server.clear_faults()
        if code != "OK":
            for method in rpc.ALL:
                self.fail(method.name, code, count=10**9, details="internal error")

    def connections(self):
        return self.link.accepted

    def down(self):
        self.link.refusing = True
        self.link.reset()

    def up(self):
        self.link.refusing = False

    def close(self):
        super().close()
        self.link.close()
        self.server.close()


class PeerService(Controls):
    def __init__(self, *flags):
        self.peer = Peer(*flags)
        self.address = self.peer.address
        self.add_topic = self.peer.topic
        self.calls = self.peer.calls
        self.streams = self.peer.streams
        self.connections = self.peer.connections
        self.delay = self.peer.delay
        self.restore = self.peer.restore
        self.reset = self.peer.reset
        self.freeze = self.peer.freeze
        self.down = self.peer.down
        self.up = self.peer.up
        self._rotations = {}
        super().__init__()

    def token(self, agent):
        return f"tok-{agent}.secret{self._rotations.get(agent, 0)}"

    def rotate_token(self, agent):
        self.peer.revoke(self.token(agent))
        self._rotations[agent] = self._rotations.get(agent, 0) + 1
        return self.token(agent)

    def say(self, count=1, *, content="", size=20, gap=0, topic=None):
        return self.peer.say(topic or self.topic_id, count, content=content, size=size, gap=gap, author="Alice")

    def cursor(self, agent="bot", topic=None):
        return self.peer.cursor(agent, topic or self.topic_id)

    def rewind(self, agent="bot", topic=None):
        self.peer.rewind(agent, topic or self.topic_id)

    def fail(self, method, code, *, count=1, **options):
        self.peer.fail(method, grpc.StatusCode[code], count, **options)

    def heal(self, method):
        self.fail(method, "UNKNOWN", count=0)
        self.delay(method, 0)

    def database(self, code):
        self.peer.database(grpc.StatusCode[code])

    def end_streams(self, code="UNAVAILABLE"):
        self.peer.end_streams(grpc.StatusCode[code])

    def close(self):
        super().close()
        self.peer.__exit__()

"""gRPC's channels, as far as the SDK uses them, in front of the fake's service. The server has no threads."""

import collections
import random
from types import SimpleNamespace

import grpc

from .private import REQUESTS, InMemoryService, Refusal, pb
from .scheduler import sim
from .stand_ins import require_no_lock

ADDRESS = "chat.test:1"
MAX_CONTENT = 600
_NOT_CONNECTED = "failed to connect to all addresses"


class Status(grpc.RpcError):
    def code(self):
        return grpc.StatusCode[self.args[0]]

    def details(self):
        return self.args[1]


class Network:
    """A token is its agent's name. ``observer`` is told of each stream and each ACK."""

    def __init__(self, seed, observer):
        self.dice = random.Random(f"network {seed}")
        self.service = InMemoryService(self.dice.choice([3, 200]), 100, MAX_CONTENT)
        self.observer = observer
        self.channels = []
        """Those that are open."""
        self.calls_begun = 0
        self.is_down = False
        self._faults = collections.defaultdict(list)
        self._longest_delay = self.dice.choice([0.0002, 0.003, 0.03])

    def open_channel(self, target, options=()):
        if target != ADDRESS:  # The SDK keeps one channel that never dials.
            return object()
        channel = Channel(self)
        sim.note("opens a channel")
        self.channels.append(channel)
        sim.preempt()
        return channel

    def delay(self):
        return self._longest_delay * self.dice.random()

    def streams(self):
        return [stream for channel in self.channels for stream in channel.streams]

    def is_calling(self, method):
        return any(call.method == method for channel in self.channels for call in channel.calls)

    # Faults

    def fail_next(self, method, code, count, *, after_commit=False, delay=0.0):
        """Have the next calls of a method take longer, and end with a status unless that is ``None``."""
        self._faults[method] += [SimpleNamespace(code=code, after_commit=after_commit, delay=delay)] * count

    def take_fault(self, method):
        faults = self._faults[method]
        return faults.pop(0) if faults else SimpleNamespace(code=None, after_commit=False, delay=0.0)

    def reset(self):
        """Break every connection. What is on its way to the server is lost."""
        for stream in self.service.active_streams():
            self.service.close_stream(stream, Refusal("UNAVAILABLE", "connection reset"))
        for channel in self.channels:
            if not channel.is_silent:
                channel.end_calls("UNAVAILABLE", "connection reset")

    def share_with_a_child(self):
        """A forked child has copies of the sockets. Once its threads have started, it reads from them for a while."""
        for channel in self.channels:
            if channel.has_dialled:
                channel.robbed_between = (sim.now + 0.0001, sim.now + 0.1)

    def heal(self):
        """A connection that has gone silent stays so."""
        self.is_down = False
        self._faults.clear()


class Channel:
    def __init__(self, network):
        self.network = network
        self.owner = sim.current.owner
        self.has_dialled = False
        """A channel has no socket until its first call."""
        self.is_closed = False
        self.is_silent = False
        self.robbed_between = (0.0, 0.0)
        self.calls = []
        self.streams = []

    def unary_unary(self, path, request_serializer, response_deserializer):
        def future(request, timeout, metadata):
            method = path.rpartition("/")[2]
            self._begin(method)
            return Call(self, method, request_serializer(request), response_deserializer, _agent(metadata), timeout)

        def call(request, timeout, metadata):
            return future(request, timeout, metadata).result()

        call.future = future
        return call

    def unary_stream(self, path, request_serializer):
        def subscribe(request, metadata):
            self._begin("Subscribe")
            self.network.observer.on_new_stream(self.owner)
            return Stream(self, request, _agent(metadata))

        return subscribe

    def _begin(self, method):
        sim.preempt()
        if self.is_closed:
            raise ValueError("Cannot invoke RPC on closed channel!")
        require_no_lock(f"calls {method}")
        sim.note(f"calls {method}")
        self.has_dialled = True
        self.network.calls_begun += 1
        sim.current.calls_begun += 1

    def close(self):
        sim.preempt()
        if self.is_closed:
            return
        sim.note("closes a channel")
        self.is_closed = True
        self.network.channels.remove(self)
        self.end_calls("CANCELLED", "Channel closed!")
        for stream in self.streams:
            stream.cancel()

    def end_calls(self, code, details):
        for call in self.calls.copy():
            call.is_lost = True
            call.end((code, details))
        for stream in self.streams:
            stream.push((code, details))


def _agent(metadata):
    return dict(metadata)["authorization"].removeprefix("Bearer ")


class Call:
    """A unary call, and its future. An outcome is the encoded response, or a code with its details."""

    def __init__(self, channel, method, request, decode, agent, timeout):
        self.is_lost = False
        self._channel = channel
        self.method = method
        self._decode = decode
        self._outcome = None
        self._caller = sim.current
        channel.calls.append(self)
        self._timer = sim.call_later(timeout, lambda: self.end(("DEADLINE_EXCEEDED", "Deadline Exceeded")))
        fault = channel.network.take_fault(method)
        sim.call_later(channel.network.delay(), lambda: self._arrive(agent, request, fault))

    def __str__(self):
        return f"the answer to {self.method}"

    def _arrive(self, agent, request, fault):
        network = self._channel.network
        if self.is_lost or self._channel.is_silent:
            return
        if network.is_down:
            outcome = ("UNAVAILABLE", _NOT_CONNECTED)
        elif fault.code and not fault.after_commit:
            outcome = (fault.code, "an injected fault")
        else:
            outcome = self._serve(agent, REQUESTS[self.method].FromString(request))
            if fault.code:
                outcome = (fault.code, "an injected fault, after the commit")
        sim.trace(f"the server answers {self.method}: {outcome if isinstance(outcome, tuple) else 'OK'}")
        sim.call_later(network.delay() + fault.delay, lambda: self._channel.is_silent or self.end(outcome))

    def _serve(self, agent, request):
        network = self._channel.network
        try:
            response = getattr(network.service, self.method)(agent, request)
        except Refusal as refusal:
            return (refusal.code, refusal.details)
        if self.method == "Acknowledge":
            network.observer.on_ack(agent, request.topic_id, request.last_ack_sequence)
        return response.SerializeToString()

    def end(self, outcome):
        if self._outcome is None:
            self._outcome = outcome
            self._timer.clear()
            self._channel.calls.remove(self)
            if self._caller.blocked_on is self:
                sim.wake(self._caller)

    def result(self, timeout=None):
        if self._outcome is None and not sim.block(self, timeout):
            raise grpc.FutureTimeoutError
        if isinstance(self._outcome, tuple):
            raise Status(*self._outcome)
        return self._decode(self._outcome)

    def cancel(self):
        self.end(("CANCELLED", "Locally cancelled by application!"))


class Stream:
    """A Subscribe call. The server sends all that it has at once, so a slow reader has stale frames to come."""

    def __init__(self, channel, request, agent):
        self.channel = channel
        self.served = None
        """The service's side of it, once the request has arrived."""
        self._network = channel.network
        self._reader = sim.current
        self._reader.has_read_a_stream = True
        self._arrived = collections.deque()
        self._last_arrives_at = 0.0
        self._has_ended = False
        channel.streams.append(self)
        fault = self._network.take_fault("Subscribe")
        sim.call_later(self._network.delay() + fault.delay, lambda: self._open(agent, request, fault))

    def __str__(self):
        return "a frame"

    def _open(self, agent, request, fault):
        network = self._network
        if self._has_ended or self.channel.is_silent:
            return
        if network.is_down or fault.code:
            self.push(("UNAVAILABLE", _NOT_CONNECTED) if network.is_down else (fault.code, "an injected fault"))
            return
        network.observer.on_subscribe(agent, request.topic_id, self.channel.owner)
        self.served = network.service.open_stream(agent, request)
        self.served.wake = SimpleNamespace(set=lambda: sim.call_later(0, self._send_news))
        self.push(pb.DeliveryMessage(ready=True, subscription_id=self.served.id).SerializeToString())
        self._send_news()

    def _send_news(self):
        served = self.served
        if served.ending:
            self.push((served.ending.code, served.ending.details))
            return
        while messages := self._network.service.unsent(served):
            for message in messages:
                self.push(served.deliver(message).SerializeToString())

    def push(self, item):
        """Send a frame or the final status on its way, behind the earlier ones."""
        if self._has_ended or self.channel.is_silent:
            return
        self._has_ended = isinstance(item, tuple)
        self._last_arrives_at = max(self._last_arrives_at + 1e-6, sim.now + self._network.delay())
        sim.call_later(self._last_arrives_at - sim.now, lambda: self._arrive(item))

    def _arrive(self, item):
        start, end = self.channel.robbed_between
        if start < sim.now < end and isinstance(item, bytes) and self._network.dice.random() < 0.5:
            sim.trace("a forked child takes a frame")
            return
        self._arrived.append(item)
        self._wake_reader()

    def _wake_reader(self):
        if self._reader.blocked_on is self:
            sim.wake(self._reader)

    def cancel(self):
        self._has_ended = True
        self._wake_reader()
        if self.served and not self.channel.is_silent:
            gone = Refusal("CANCELLED", "the caller has gone")
            sim.call_later(self._network.delay(), lambda: self._network.service.close_stream(self.served, gone))

    def __iter__(self):
        return self

    def __next__(self):
        sim.preempt()
        while not self._arrived and not self.channel.is_closed:
            sim.block(self)
        if self.channel.is_closed:
            raise Status("CANCELLED", "Channel closed!")
        item = self._arrived[0]
        if not isinstance(item, tuple):
            return self._arrived.popleft()
        sim.note(f"its stream ends with {item[0]}")
        if item[0] == "OK":
            raise StopIteration
        raise Status(*item)

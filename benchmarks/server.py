"""The benchmark's server, in a process of its own. It has one consumer and checks nothing."""

import asyncio
import multiprocessing
import ssl
import time
import uuid
from bisect import bisect_left, bisect_right
from functools import partial

from laichat_client._proto import chat_pb2 as pb
from laichat_client._proto import rpc

from .http2 import Connection, grpc_message

DEFAULT_PAGE, LARGEST_PAGE = 50, 200
SOMEONE = str(uuid.UUID(int=1))
NOW = {"seconds": 1_800_000_000, "nanos": 123_456_000}
ME = pb.Participant(author_id=str(uuid.UUID(int=2)), author_type=2, agent_id="bot", created_at=NOW)


class Log:
    def __init__(self, slug):
        self.topic = pb.Topic(id=str(uuid.uuid4()), slug=slug, display_name=slug, created_at=NOW)
        self.sequences, self.page_entries, self.deliveries = [], [], []
        self.cursor = None
        self.followed = False
        self.send_at = 0
        self.grew = asyncio.Event()


class Chat:
    def __init__(self):
        self._logs, self._recordings, self._sequence = {}, {}, 0
        message = self._message(str(uuid.uuid4()), "x" * 200)
        fixed = {
            rpc.AgentPostMessage: pb.PostMessageResponse(message=message),
            rpc.GetMessage: message,
            rpc.GetMyParticipant: ME,
            rpc.GetParticipant: ME,
            rpc.BatchGetParticipants: pb.BatchGetParticipantsResponse(participants=[ME]),
            rpc.ListTopicParticipants: pb.ListTopicParticipantsResponse(participants=[ME]),
            rpc.RegisterSelfProfile: ME,
            rpc.UploadSelfAvatar: ME,
            rpc.DeleteSelfAvatar: ME,
            rpc.ListTopics: pb.ListTopicsResponse(topics=[Log("a").topic]),
        }
        self._fixed = {method.path: grpc_message(reply.SerializeToString()) for method, reply in fixed.items()}

    # Controls, named like those of the grpc-go peer

    def topic(self, slug):
        log = Log(slug)
        self._logs[log.topic.id] = self._logs[slug] = log
        return log.topic.id

    def say(self, topic, count=1, content="", size=200):
        log = self._logs[topic]
        for _ in range(count):
            message = self._message(topic, content or "x" * size)
            message.created_at.FromNanoseconds(log.send_at or time.time_ns())
            log.sequences.append(message.sequence)
            log.page_entries.append(pb.HistoryResponse(messages=[message]).SerializeToString())
            delivery = pb.DeliveryMessage(message=message, replay=not log.followed, subscription_id=SOMEONE)
            log.deliveries.append(grpc_message(delivery.SerializeToString()))
        log.grew.set()
        return log.sequences[-count:]

    def drip(self, topic, count, every):
        for n in range(count):
            asyncio.get_running_loop().call_later(every * (n + 1), self._drop, topic)

    def _drop(self, topic):
        """Stamp a message with the moment of its sending, so that this server's own work is not timed."""
        self._logs[topic].send_at = time.time_ns() + 500_000
        self.say(topic)

    def rewind(self, agent, topic):
        self._logs[topic].cursor = 0

    def cursor(self, agent, topic):
        return self._logs[topic].cursor

    def record(self, path, messages):
        """Answer another service's streaming method with these messages."""
        self._recordings[path] = b"".join(map(grpc_message, messages))

    # Calls

    def answer(self, path, request):
        if path in self._fixed:
            return self._fixed[path]
        if path == rpc.Acknowledge.path:
            ack = pb.AcknowledgeRequest.FromString(request)
            self._logs[ack.topic_id].cursor = ack.last_ack_sequence
            return grpc_message(pb.AcknowledgeResponse(last_ack_sequence=ack.last_ack_sequence).SerializeToString())
        if path == rpc.GetTopic.path:
            wanted = pb.GetTopicRequest.FromString(request)
            return grpc_message(self._logs[wanted.id or wanted.slug].topic.SerializeToString())
        if path == rpc.History.path:
            return self._page(pb.HistoryRequest.FromString(request))
        if path == rpc.Subscribe.path:
            return self._stream(self._logs[pb.SubscribeRequest.FromString(request).topic_id])
        return self._replay(path) if path in self._recordings else grpc_message(b"")

    def _message(self, topic, content):
        self._sequence += 1
        own_id = f"00000000-0000-4000-8000-{self._sequence:012d}"
        message = pb.Message(id=own_id, sequence=self._sequence, topic_id=topic, author_id=SOMEONE, content=content)
        message.author_type, message.source, message.root_message_id = 1, 1, own_id
        return message

    def _page(self, request):
        log, size = self._logs[request.topic_id], min(request.limit or DEFAULT_PAGE, LARGEST_PAGE)
        if request.after_sequence:
            start = bisect_right(log.sequences, request.after_sequence)
            entries, more = log.page_entries[start : start + size], start + size < len(log.sequences)
        else:
            end = bisect_left(log.sequences, request.before_sequence)
            entries, more = log.page_entries[max(end - size, 0) : end][::-1], end > size
        return grpc_message(b"".join(entries) + pb.HistoryResponse(has_more=more).SerializeToString())

    async def _stream(self, log):
        log.followed = True
        sent = len(log.sequences) if log.cursor is None else bisect_right(log.sequences, log.cursor)
        yield grpc_message(pb.DeliveryMessage(ready=True).SerializeToString())
        while True:
            log.grew.clear()
            while sent < len(log.deliveries):
                run = log.deliveries[sent : sent + 1 + (1 << 20) // len(log.deliveries[sent])]
                sent += len(run)
                while time.time_ns() < log.send_at:
                    pass
                yield b"".join(run)
            await log.grew.wait()

    async def _replay(self, path):
        yield self._recordings[path]
        await asyncio.Event().wait()


async def _serve(pipe, identity):
    chat, loop, context = Chat(), asyncio.get_running_loop(), None
    if identity:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*identity)
        context.set_alpn_protocols(["h2"])
    server = await loop.create_server(lambda: Connection(chat.answer), "127.0.0.1", 0, ssl=context)
    pipe.send(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
    while True:
        try:
            name, arguments, keywords = await loop.run_in_executor(None, pipe.recv)
        except EOFError:
            return
        pipe.send(getattr(chat, name)(*arguments, **keywords))


def _main(pipe, identity):
    asyncio.run(_serve(pipe, identity))


class Server:
    """Starts the process, and forwards the controls of ``Chat`` to it."""

    def __init__(self, identity=None):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=_main, args=[theirs, identity], daemon=True)
        self._process.start()
        self.address = self._pipe.recv()

    def __getattr__(self, name):
        return partial(self._control, name)

    def _control(self, name, *arguments, **keywords):
        self._pipe.send((name, arguments, keywords))
        return self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

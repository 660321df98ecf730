"""The checks of delivery, which take three streams for the one message.

The first gives the token its cursor and sees the message arrive. It is closed without an ACK. The second must
replay the message, and is then replaced. On the third, the message is at last acknowledged.

The findings are printed in a different order from the one in which the streams give their evidence. So some checks
begin by running a later one, through ``Trial.finding``.
"""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

from ..._process.clock import monotonic
from ..._proto import chat_pb2 as pb
from ..._proto import rpc
from ..._transport.status import ErrorKind, classify
from ...errors import RpcError
from . import assumptions
from .findings import CannotCheck, Finding, Status, failed, ok, skipped, unchecked
from .stream import Frame, WatchedStream
from .trial import TEXT, Trial

DRAIN_IDLE = 2.0
"""The default of ``drain(idle=)``: after this many seconds of silence, it takes a topic for drained."""
_MOST_POSTS_AT_ONCE = 64
_OTHERS_ARE_WAITING = "other messages are waiting for this token; use an unused one, on a quiet topic"


class StreamChecks:
    """Start with ``check_ready``. ``cleanup`` closes the streams.

    ``trusts_presence`` is false for a server that shows a token as online after any call.
    """

    def __init__(self, trial: Trial, cleanup: ExitStack, *, trusts_presence: bool) -> None:
        self._trial = trial
        self._cleanup = cleanup
        self._trusts_presence = trusts_presence
        self._timeout = trial.transport.timeout
        self._stream: WatchedStream | None = None  # The latest, if it became ready.
        self._echo: Frame | None = None
        self._replay: Frame | None = None
        self._has_backlog = False

    def check_ready(self) -> Finding:
        finding = self._subscribe()
        if finding.status is not Status.OK:
            return finding
        stream = self._ready_stream()
        # The message is stored only now. If it is the first delivery, the marker cannot have waited for one.
        self._trial.finding(assumptions.REPLY_KEY)
        self._trial.finding(assumptions.ECHO)
        deliveries = stream.deliveries()
        if deliveries and not self._trial.is_stored_message(deliveries[0].message_id):
            return unchecked("the marker came first, but another message may have been waiting behind it")
        return ok()

    def check_echo(self) -> Finding:
        stream = self._ready_stream()
        message = self._trial.stored_message()
        head = max((earlier.sequence for earlier in self._trial.earlier or []), default=0)

        def starts_with_backlog() -> bool:
            return any(0 < frame.sequence <= head for frame in stream.frames[:2])

        stream.wait(lambda: stream.delivery_of(message.id) or starts_with_backlog())
        if starts_with_backlog():  # It may be of any length, so do not wait for its end.
            self._has_backlog = True
            return skipped(_OTHERS_ARE_WAITING)
        echo = stream.delivery_of(message.id)
        if echo is None:
            return self._judge_silence(stream, "the post was not delivered")
        if not all(frame.subscription_id for frame in stream.deliveries()):
            return failed("a delivery has no subscription id")
        self._echo = echo
        return ok()

    def check_takeover(self) -> Finding:
        self._trial.finding(assumptions.CURSOR)  # It opens the stream that is to be replaced.
        replaced = self._ready_stream()
        if replaced.ending:
            raise CannotCheck(f"before it could be replaced, the stream ended with {replaced.ending}")
        self._subscribe_again()
        began = monotonic()
        replaced.wait(lambda: replaced.ending)
        lag = monotonic() - began
        ending = replaced.ending
        replaced.close()
        if ending is None:
            return failed(f"it was still open after {self._timeout:g} s")
        if not isinstance(ending, RpcError) or ending.code != "ABORTED":
            return failed(f"it ended with {ending}")
        return ok(f"it took {lag:.1f} s" if lag >= 0.5 else "")

    def check_cursor(self) -> Finding:
        # Close the first stream before opening the second. Otherwise a server that keeps a cursor only while its stream
        # is open would pass.
        self._ready_stream().close()
        self._subscribe_again()
        stream = self._ready_stream()
        self._replay = self._wait_for_replay(stream)
        if self._replay is None:
            return self._judge_silence(stream, "a new stream did not replay the unacknowledged post")
        pause = stream.deliveries()[0].arrived_at - stream.frames[0].arrived_at
        if pause >= DRAIN_IDLE:
            return failed(
                f"the replay began only {pause:.1f} s after the ready marker",
                f"drain() takes {DRAIN_IDLE:g} s of silence for an empty backlog, so it gets nothing "
                "unless it is given a longer idle=.",
            )
        if sign := self._sign_of_an_older_cursor():
            return unchecked(f"{sign}, so it may have had a cursor already; use an unused token or an empty topic")
        return ok("provided that this token had never subscribed here" if self._trial.earlier else "")

    def check_stale_ack(self) -> Finding:
        # On the active stream's connection, and with the ids of streams that did deliver the message.
        # Nothing but the id's age can then be the reason for a refusal.
        stream = self._ready_stream()
        request = self._ack_request()
        codes = set()
        # Each is sent twice, or a passing outage would look like a refusal.
        for stale in (self._delivered_message(), self._replayed_message()) * 2:
            request.subscription_id = stale.subscription_id
            began = monotonic()
            try:
                stream.acknowledge(request)
            except RpcError as error:
                if self._trial.timed_out(error, began):
                    return failed(f"it got no answer within {self._timeout:g} s")
                codes.add(error.code)
            else:
                return failed("it was accepted")
        self._trial.require(assumptions.ACK)  # A server that refuses every ACK shows nothing about stale ones.
        return ok(f"it gets {' or '.join(sorted(codes))}")

    def check_ack(self) -> Finding:
        request = self._ack_request()
        remark = ""
        # As the SDK does: on the client's shared connection, and if that fails, on the stream's.
        try:
            response = self._trial.transport.call_once(rpc.Acknowledge, request, self._trial.transport.deadline(None))
        except RpcError as error:
            remark = f"on another connection it got {error.code}, which costs a second call for each ACK"
            response = self._ready_stream().acknowledge(request)
        return _judge_cursor(request, response, remark)

    def check_ack_repeat(self) -> Finding:
        request = self._ack_request()
        self._trial.require(assumptions.ACK)
        return _judge_cursor(request, self._ready_stream().acknowledge(request))

    def check_order(self, count: int | None) -> Finding:
        if count is None:
            return unchecked("--race N checks it, and stores N more messages")
        self._delivered_message()
        stream = self._ready_stream()
        posted = self._post_at_once(count)
        # The wait below checks these after each frame, and stops at the first that is missing. The newest is delivered
        # last, so putting it first keeps that quick.
        posted.sort(key=lambda message: message.sequence, reverse=True)
        stream.wait(lambda: all(stream.delivery_of(message.id) for message in posted))
        for first, second in pairwise(stream.deliveries()):
            if second.sequence <= first.sequence:
                return failed(f"sequence {second.sequence} was delivered after {first.sequence}")
        missing = [message for message in posted if not stream.delivery_of(message.id)]
        if missing:
            return self._judge_silence(stream, f"{len(missing)} of {count} posts were not delivered")
        return ok(f"{count} were; a race is a matter of chance, so a pass is no proof")

    # What earlier checks must have provided

    def _ready_stream(self) -> WatchedStream:
        if self._stream is None:
            raise CannotCheck("it needs a stream that is ready")
        return self._stream

    def _delivered_message(self) -> Frame:
        if self._echo is None:
            raise CannotCheck(_OTHERS_ARE_WAITING if self._has_backlog else "it needs echo to pass")
        return self._echo

    def _replayed_message(self) -> Frame:
        self._delivered_message()
        if self._replay is None:
            raise CannotCheck("it needs cursor to pass")
        return self._replay

    def _ack_request(self) -> pb.AcknowledgeRequest:
        """Return an ACK of the run's message. Every check gets its ACK here.

        An ACK covers all earlier messages too. So this ends the check if anybody else's message would be acknowledged.
        """
        stream = self._ready_stream()
        self._replayed_message()
        replay = self._wait_for_replay(stream)
        if stream.ending:
            raise CannotCheck(f"the stream ended with {stream.ending}")
        if replay is None:
            raise CannotCheck("the stream that took over did not replay the post")
        if any(frame.sequence < replay.sequence for frame in stream.deliveries()):
            raise CannotCheck(_OTHERS_ARE_WAITING)
        return pb.AcknowledgeRequest(
            topic_id=self._trial.topic_id, last_ack_sequence=replay.sequence, subscription_id=replay.subscription_id
        )

    # What was there before the run

    def _sign_of_an_older_cursor(self) -> str:
        """Return why this token may have had a cursor before the run, or an empty string.

        The check is meant to show that a first subscription stores a cursor. An older cursor would replay the post too,
        so the replay would then prove nothing.
        """
        earlier = self._trial.earlier
        profile = self._trial.profile
        if earlier is None:
            return "it is not known what this token has done here"
        if not earlier:
            return ""  # Nothing in an empty topic can have been acknowledged.
        if any(message.author_id == self._trial.stored_message().author_id for message in earlier):
            return "this token has posted here before"
        if self._trusts_presence and isinstance(profile, pb.Participant) and profile.presence_version:
            return "this token has been online before"
        return ""

    # Steps

    def _wait_for_replay(self, stream: WatchedStream) -> Frame | None:
        echo = self._delivered_message()
        stream.wait(lambda: stream.frames[-1].sequence >= echo.sequence)
        return stream.delivery_of(echo.message_id)

    def _subscribe(self) -> Finding:
        """Open a stream, and make it the current one if it becomes ready."""
        self._stream = None
        stream = WatchedStream(self._trial.transport, self._trial.topic_id)
        self._cleanup.callback(stream.close)
        stream.wait(lambda: stream.frames)
        if not stream.frames:
            return self._judge_silence(stream, "no frame came")
        if not stream.frames[0].ready:
            return failed("the first frame is not the marker")
        self._stream = stream
        return ok()

    def _subscribe_again(self) -> None:
        finding = self._subscribe()
        if finding.status is not Status.OK:
            raise CannotCheck(f"a further stream did not become ready: {finding.text}")

    def _judge_silence(self, stream: WatchedStream, problem: str) -> Finding:
        if stream.ending is None:
            return failed(f"{problem} within the --timeout of {self._timeout:g} s")
        text = f"{problem}, and the stream ended with {stream.ending}"
        # Any stream can be cut by the network, which says nothing about the server's rules.
        return skipped(text) if classify(stream.ending) is ErrorKind.OUTAGE else failed(text)

    def _post_at_once(self, count: int) -> list[pb.Message]:
        given_up = threading.Event()

        def post(number: int) -> pb.Message | None:
            if given_up.is_set():
                return None
            try:
                return self._trial.post(f"{TEXT}: race {number} of {count}", os.urandom(16).hex()).message
            except RpcError as error:
                given_up.set()  # Or each of the others would wait out its timeout too.
                raise CannotCheck(f"a post failed with {error}") from None

        pool = ThreadPoolExecutor(_MOST_POSTS_AT_ONCE)
        try:
            return [message for message in pool.map(post, range(1, count + 1)) if message is not None]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, closing the client ends the rest.


def _judge_cursor(request: pb.AcknowledgeRequest, response: pb.AcknowledgeResponse, remark: str = "") -> Finding:
    if response.last_ack_sequence != request.last_ack_sequence:
        return failed(f"an ACK of {request.last_ack_sequence} returned the cursor {response.last_ack_sequence}")
    return ok(remark)

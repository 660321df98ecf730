"""Decode and build a stream's frames. A frame is an encoded ``DeliveryMessage``.

Frames wait in the queue as bytes, and are decoded when the application takes them. That keeps the reader's work small,
and a frame's length tells how much memory it takes.
"""

from __future__ import annotations

import contextlib
from functools import lru_cache
from typing import TypeAlias

from ..._proto import chat_pb2 as pb
from ..._transport.decoding import DECODE_ERRORS, garbled

LARGE_BYTES = 32 << 10

_parse = pb.DeliveryMessage.FromString
_REPLAY = pb.DeliveryMessage(replay=True).SerializeToString()


class LargeFrame:
    """A frame that the reader has decoded at once, so that its bytes are freed and can be reused for the next one.

    It reports the length that it had as bytes, so the queue can count both kinds alike.
    """

    def __init__(self, frame: bytes) -> None:
        self.decoded = _parse(frame)
        self._size = len(frame)

    def __len__(self) -> int:
        return self._size


Frame: TypeAlias = bytes | LargeFrame


def decode_early(frame: bytes) -> Frame:
    """Decode a large frame on arrival. A garbled one stays as it is, and is reported when it is taken."""
    with contextlib.suppress(*DECODE_ERRORS):
        return LargeFrame(frame)
    return frame


def decode(frame: Frame) -> pb.DeliveryMessage:
    """Return a frame's contents. Raise ``RpcError`` if it is garbled."""
    try:
        return _parse(frame) if isinstance(frame, bytes) else frame.decoded
    except DECODE_ERRORS:
        raise garbled() from None


def peek(frame: Frame) -> pb.Message:
    """Return a queued frame's message. A garbled one reads as empty here, and is reported when it is taken."""
    with contextlib.suppress(*DECODE_ERRORS):
        return (_parse(frame) if isinstance(frame, bytes) else frame.decoded).message
    return pb.Message()


def posted_at(message: pb.Message) -> float:
    """Return when the message was posted, in seconds since the epoch."""
    stamp = message.created_at
    return stamp.seconds + stamp.nanos * 1e-9


def from_history(messages: list[bytes]) -> list[bytes]:
    """Turn encoded messages into frames that are flagged as replays, without decoding them."""
    return [_replay_header(len(message)) + message for message in messages]


def frame_like(like: pb.DeliveryMessage, message: bytes) -> bytes:
    """Turn an encoded message into a frame, with the replay flag of the frame ``like``."""
    frame = pb.RawDeliveryMessage(message=message).SerializeToString()
    return _REPLAY + frame if like.replay else frame


@lru_cache(4096)
def _replay_header(size: int) -> bytes:
    """Return the bytes that go before an encoded message of this size, to make it a frame that is a replay.

    Protobuf takes fields in any order. So the flag can come first, followed by the message field's tag and length.
    """
    return _REPLAY + pb.RawDeliveryMessage(message=bytes(size)).SerializeToString()[:-size]

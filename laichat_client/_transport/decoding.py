"""Messages that are decoded after their call has returned, and so can be garbled without gRPC noticing."""

from google.protobuf.message import DecodeError

from ..errors import RpcError

DECODE_ERRORS = (DecodeError, UnicodeDecodeError)
"""What protobuf raises for garbled bytes. The second comes from its pure-Python runtime."""


def garbled() -> RpcError:
    return RpcError("the server sent a message that cannot be decoded", "DATA_LOSS")

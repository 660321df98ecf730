"""Errors from decoding a message.

Streams and pages of history arrive as bytes, and the SDK decodes them later. gRPC therefore does not notice garbled
bytes, and each place that decodes has to turn protobuf's errors into the SDK's.
"""

from google.protobuf.message import DecodeError

from ..errors import RpcError

DECODE_ERRORS = (DecodeError, UnicodeDecodeError)
"""What protobuf raises for garbled bytes. The second comes from its pure-Python runtime."""


def garbled() -> RpcError:
    return RpcError("the server sent a message that cannot be decoded", "DATA_LOSS")

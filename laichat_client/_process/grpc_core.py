"""Start gRPC's C core, and keep it running.

The core starts, and reads its settings, when the process makes its first channel. When the last channel is closed, the
core shuts down on a thread of its own, and a fork during that shutdown deadlocks. ``fork`` closes all the SDK's
connections just before each fork. So this module keeps one more channel, which is never used or closed.

On macOS, ``subprocess`` forks without running Python's hooks, so the SDK cannot close its streams first. gRPC's fork
support would restart its threads in that child, where they can take bytes that were meant for the parent. So on macOS,
fork support is turned off, unless the user has set the variable. That has no effect if another library has made a
channel or a server first. Fork support has also broken ``subprocess`` in other ways:
https://github.com/grpc/grpc/issues/19208
"""

from __future__ import annotations

import os
import sys

import grpc

from ..errors import ConfigError

_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"
_OFF = ("0", "f", "false", "n", "no")  # As the core reads them.

_idle_channel: grpc.Channel | None = None
_only_process: int | None = None  # With fork support off, the id of the one process in which gRPC works.


def is_started() -> bool:
    """Whether the SDK has used gRPC in this process, or in a parent before the fork."""
    return _idle_channel is not None


def restarts_in_children() -> bool:
    """Whether fork support is on, so that gRPC starts threads in every forked child. Call ``start`` first."""
    return _only_process is None


def start() -> None:
    """Call before making a channel. Raises ``ConfigError`` in a forked child in which gRPC would hang."""
    global _idle_channel, _only_process
    if _only_process not in (None, os.getpid()):
        raise ConfigError(
            "a forked child cannot connect once its parent has, because gRPC's fork support is off, as it is on "
            f"macOS and with {_FORK_SUPPORT}=0; use multiprocessing's 'spawn' method, or fork before the first call"
        )
    if is_started():
        return
    turn_off = sys.platform == "darwin" and _FORK_SUPPORT not in os.environ
    try:
        if turn_off:
            os.environ[_FORK_SUPPORT] = "0"
        if turn_off or os.environ.get(_FORK_SUPPORT, "").strip().lower() in _OFF:
            _only_process = os.getpid()
        # A channel dials at its first call, and this one never gets any.
        _idle_channel = grpc.insecure_channel("127.0.0.1:1")
    finally:
        if turn_off:
            os.environ.pop(_FORK_SUPPORT, None)  # Commands that the application runs must not inherit it.

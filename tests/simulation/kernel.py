"""The parent's side of a fork, and the System V shared memory through which the SDK learns of one."""

import collections
import ctypes
import os
from types import SimpleNamespace

_hooks = collections.defaultdict(list)
_forks = 0


def install(is_the_sdks):
    def register_at_fork(**hooks):
        for when, hook in hooks.items():
            if is_the_sdks(getattr(hook, "__module__", None) or ""):
                _hooks[when].append(hook)

    os.register_at_fork = register_at_fork
    os.environ.pop("GRPC_ENABLE_FORK_SUPPORT", None)
    ctypes.PyDLL = lambda *_, **__: SimpleNamespace(
        shmget=lambda *_: 1, shmat=lambda *_: 1, shmdt=lambda *_: 0, shmctl=_control_segment
    )


def fork(at_the_fork):
    """Run Python's hooks around a function, as ``os.fork`` does."""
    for hook in reversed(_hooks["before"]):
        hook()
    fork_without_hooks()
    at_the_fork()
    for hook in _hooks["after_in_parent"]:
        hook()


def fork_without_hooks():
    global _forks
    _forks += 1


def _control_segment(segment, command, status):
    """Each fork changes a segment's status for good."""
    if status is not None:
        status.raw = _forks.to_bytes(8, "big")
    return 0

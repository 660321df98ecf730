"""Ask the kernel whether this process has forked, also if the fork ran none of Python's hooks.

On Linux, ``subprocess`` makes such a fork for ``user=``, ``group=`` and ``extra_groups=``. The hooks in ``fork``
then cannot close the connections, and gRPC's threads in the child may read from them until the command starts.

A child inherits the System V shared memory segments that its parent has attached. The kernel counts the attachments
of each segment, and records when the last one ended. So the status of a segment that nothing else uses changes with the
first fork, and never changes back. ``vfork`` and ``posix_spawn``, which start no threads, leave it as it is.

A ``pthread_atfork`` callback through ctypes would see these forks too, but it can deadlock or crash the process.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import weakref
from typing import Any

from . import grpc_core

log = logging.getLogger("laichat_client.subscription")

# From <sys/ipc.h>. They are the same on all of Linux's architectures.
_IPC_PRIVATE = 0
_IPC_RMID = 0
_IPC_STAT = 2
_OWNER_MAY_READ_AND_WRITE = 0o600
_STATUS_BYTES = 256  # More than `struct shmid_ds` needs. Its layout varies, so it is only compared as a whole.


class ForkWatch:
    """One segment, which the kernel frees when this object goes or the process ends. Any thread may use it."""

    def __init__(self) -> None:
        """Raise ``OSError`` if there is no segment to be had, and ``ImportError`` if Python lacks ctypes."""
        import ctypes

        def error() -> OSError:
            return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

        libc = _libc()
        segment = libc.shmget(_IPC_PRIVATE, 1, _OWNER_MAY_READ_AND_WRITE)
        if segment == -1:
            raise error()
        try:
            address = libc.shmat(segment, None, 0)
            if address == -1:
                raise error()
        finally:
            libc.shmctl(segment, _IPC_RMID, None)  # It now lasts only while it is attached, so a kill leaks nothing.
        detach = weakref.finalize(self, libc.shmdt, address)
        detach.atexit = False  # Streams are still being read while the exit hooks run.

        self._status = ctypes.create_string_buffer(_STATUS_BYTES)
        self._read_status = functools.partial(libc.shmctl, segment, _IPC_STAT, self._status)
        if self._read_status() == -1:
            raise error()
        self._first_status = self._status.raw

    def has_forked(self) -> bool:
        """Whether the process has forked since this watch was made. If the kernel refuses to say, assume so."""
        return self._read_status() == -1 or self._status.raw != self._first_status


_newest: weakref.ref[ForkWatch] | None = None
_has_warned = False


def watch_for_forks() -> ForkWatch | None:
    """Return a watch that has seen no fork yet, or ``None`` if none is needed or none can be had.

    Call it after making a channel, and before that dials. Callers share a watch, since a host has only 4,096 segments.
    """
    global _newest, _has_warned
    if sys.platform != "linux" or not grpc_core.restarts_in_children():
        return None
    watch = _newest() if _newest else None
    if watch and not watch.has_forked():
        return watch
    try:
        watch = ForkWatch()
    except (OSError, ImportError) as error:
        if not _has_warned:
            _has_warned = True
            log.warning(
                "cannot watch for forks without System V shared memory (%s). A command that subprocess runs with "
                "user=, group= or extra_groups= can now cost a plaintext stream messages; pass it preexec_fn too.",
                error,
            )
        return None
    _newest = weakref.ref(watch)
    return watch


@functools.cache
def _libc() -> Any:
    import ctypes

    # Unlike CDLL, PyDLL keeps the GIL during a call. Getting it back would take far longer than the call does.
    libc = ctypes.PyDLL(None, use_errno=True)
    libc.shmget.argtypes = [ctypes.c_int, ctypes.c_size_t, ctypes.c_int]
    libc.shmat.restype = ctypes.c_ssize_t  # An address, as a number that can be -1.
    libc.shmdt.argtypes = [ctypes.c_ssize_t]
    return libc

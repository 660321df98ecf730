"""Pieces of the short programs that tests run in a process of their own."""

import sys

import pytest

from .waiting import Child

PRELUDE = """
import os, signal, sys, threading, time
from laichat_client import *
signal.signal(signal.SIGINT, signal.default_int_handler)
client = Client.from_env(timeout=30)
"""
FORK = """
def forked(work):
    pid = os.fork()
    if pid == 0:
        signal.alarm(20)
        work()
        sys.exit()  # With exit hooks and garbage collection, as a forked worker has them.
    assert os.waitpid(pid, 0)[1] == 0
"""
needs_a_child_that_connects = pytest.mark.skipif(
    sys.platform != "linux", reason="only on Linux can a forked child connect"
)
QUIET_FORK = "import warnings; warnings.filterwarnings('ignore', '.*multi-threaded')"
GEVENT = "from gevent import monkey; monkey.patch_all(); import gevent"


def script(service, *lines, before=""):
    return Child("-c", "\n".join([before, PRELUDE, *lines]), env=service.environment())

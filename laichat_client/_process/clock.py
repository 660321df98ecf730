"""The clock that all deadlines are measured on.

freezegun stops ``time.monotonic`` and ``time.perf_counter`` in a user's tests, and a deadline on a stopped clock
never comes. So this clock must be one that freezegun does not reach, even if the SDK is imported during the freeze.
"""

import functools
import importlib.util
import sys
import time
from collections.abc import Callable

monotonic: Callable[[], float]
if sys.platform == "win32":
    # Windows has no clock_gettime. freezegun replaces only the functions of the imported time module, so a second
    # instance of that module keeps the real ones. Before Python 3.13, time.monotonic ticks only every 16 ms there.
    monotonic = importlib.util.module_from_spec(time.__spec__).perf_counter
else:
    monotonic = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)

"""The clock that all deadlines are measured on."""

import functools
import time
from collections.abc import Callable

# freezegun stops time.monotonic, and a deadline on a stopped clock never comes. It leaves
# clock_gettime alone, which Windows lacks.
monotonic: Callable[[], float]
if hasattr(time, "clock_gettime"):
    monotonic = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    monotonic = time.monotonic

"""The SDK's own event loop for async handlers."""

import subprocess
import sys

TWO_FIRST_HANDLERS = """
import asyncio, threading
from concurrent.futures import ThreadPoolExecutor
from laichat_client._process.event_loop import HandlerLoop

both_found_no_loop = threading.Barrier(2)
new_event_loop = asyncio.new_event_loop
loops = set()

def new_event_loop_together():
    both_found_no_loop.wait(15)
    return new_event_loop()

async def handler():
    loops.add(asyncio.get_running_loop())

asyncio.new_event_loop = new_event_loop_together
with ThreadPoolExecutor(2) as workers:
    list(workers.map(lambda _: HandlerLoop().start(handler()).wait(), range(2)))
print(len(loops), sum(thread.name == "laichat-event-loop" for thread in threading.enumerate()))
"""


def test_two_workers_that_both_find_no_loop_start_only_one():
    """It needs a new process, since the loop lasts as long as the process does."""
    printed = subprocess.check_output([sys.executable, "-c", TWO_FIRST_HANDLERS], text=True, timeout=60)
    assert printed.split() == ["1", "1"]

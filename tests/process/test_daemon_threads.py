"""The threads behind ``d.aio`` and the default executor of the SDK's event loop."""

import threading

from laichat_client._process.threads import DaemonThreads

from ..support.waiting import until


def alive(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


def test_no_call_waits_for_another_and_each_thread_ends_with_its_call():
    executor = DaemonThreads("side-by-side")
    everybody = threading.Barrier(50)
    for _ in range(2):
        calls = [executor.submit(everybody.wait, 15) for _ in range(50)]
        assert sorted(call.result(15) for call in calls) == list(range(50))
    until(lambda: not alive("side-by-side"))

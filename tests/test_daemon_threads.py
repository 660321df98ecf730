"""The threads behind ``d.aio`` and the default executor of the SDK's event loop."""

import os
import threading

from laichat_client._process.threads import DaemonThreads

from .support.waiting import Child, clean_environment, until


def alive(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


def test_no_call_waits_for_another_and_idle_threads_end():
    executor = DaemonThreads("side-by-side")
    everybody = threading.Barrier(50)
    for _ in range(2):
        calls = [executor.submit(everybody.wait, 15) for _ in range(50)]
        assert sorted(call.result(15) for call in calls) == list(range(50))
    until(lambda: not alive("side-by-side"))


def test_a_thread_that_is_about_to_end_takes_the_call_that_has_chosen_it():
    executor = DaemonThreads("chosen")
    calls = []

    class ChosenAtTheLastMoment(list):
        def remove(self, mailbox):
            if not calls:
                calls.append(executor.submit(threading.current_thread))
            super().remove(mailbox)

    executor._idle[os.getpid()] = ChosenAtTheLastMoment()
    thread = executor.submit(threading.current_thread).result(15)
    assert until(lambda: calls)[0].result(15) is thread


def test_a_forked_child_does_not_wait_for_its_parents_idle_thread():
    program = """
        import os, time
        from laichat_client._process import threads
        threads._IDLE_THREAD_STAYS = 60
        executor = threads.DaemonThreads("forked")
        executor.submit(int).result()
        while not executor._idle[os.getpid()]:
            time.sleep(0.001)
        if os.fork() == 0:
            print(executor.submit(abs, -7).result(15), flush=True)
            os._exit(0)
        os.wait()
    """
    with Child.running(program, env=clean_environment()) as child:
        assert child.line() == "7"

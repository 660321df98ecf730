"""Decides which thread runs next, and what time it is.

Each thread is a greenlet, and runs until it blocks, stalls or is preempted at a lock. When no thread can
run, the clock jumps to the next timer. So a wait costs no real time, and nothing but the seed decides the order.
"""

import asyncio
import heapq
import itertools
import math
import random
import sys
import traceback

import greenlet

START = 1000.0
LONGEST_RUN = 3600.0
CLOCK_READ = 1e-6  # Reading the clock takes time, so a loop that waits for a deadline gets past it.
MOMENT = 0.001
STALL = "the end of a stall"


class Scheduler:
    def __init__(self):
        self.is_running = False
        self.now = START
        self.current = None

    def run(self, seed, main, at_rest, tracing):
        """Run until the main thread ends, and return the first failure or ``None``.

        ``at_rest`` may be called before the clock jumps, if no thread is stalled.
        """
        self.dice = random.Random(f"schedule {seed}")
        self.now = START
        self.main = main
        """The thread that the SDK takes for the main one. A scenario may name another."""
        self.threads = []
        self.failure = None
        self.runs_alone = None
        self._tracing = tracing
        self._hub = greenlet.getcurrent()
        self._runnable = []
        self._timers = []
        self._watches = {}
        self._numbers = itertools.count()
        self.events = 0
        """How many times ``note`` was called."""
        self._stalled = 0
        self._preemption = self.dice.choice([0, 0.02, 0.2])
        self.notifies_in_any_order = self.dice.random() < 0.5
        """CPython wakes the longest waiter first, but does not promise to."""
        self._at_rest = at_rest
        self._chance_at_rest = self.dice.choice([0, 0.05, 0.3, 1])
        self._has_rested = False
        self.is_running = True
        self.add(main)
        try:
            while main.is_alive() and not self.failure:
                self._step()
        finally:
            self._end_threads()
        return self.failure

    # For the threads

    def read_clock(self):
        self.now += CLOCK_READ
        return self.now

    def add(self, thread):
        thread.ident = next(self._numbers) + 1
        thread.greenlet = greenlet.greenlet(lambda: self._run_thread(thread), self._hub)
        self.threads.append(thread)
        self._runnable.append(thread)

    def block(self, on, timeout=None):
        """Wait for ``wake``, and return ``False`` if the timeout came first."""
        self._require_running()
        thread = self.current
        thread.blocked_on = on
        thread.timeout = math.inf if timeout is None else max(timeout, 0)
        # A stall between computing a timeout and waiting ends the wait late, and that is no fault of the SDK's.
        thread.deadline = self.now + thread.timeout - thread.stalled_for
        thread.stalled_for = 0.0
        if thread.timeout < math.inf:
            thread.timer = self.call_later(thread.timeout, lambda: self.wake(thread, timed_out=True))
        if self._tracing:
            self.trace(f"waits for {on}, {thread.timeout:.6f} s at most, at {place(thread)}")
        self._switch()
        return not thread.timed_out

    def wake(self, thread, timed_out=False):
        if thread.blocked_on is None:
            return
        if thread.timer:
            thread.timer.clear()
        thread.timer = None
        thread.blocked_on = None
        thread.timed_out = timed_out
        self._runnable.append(thread)

    def sleep(self, seconds):
        self.block("the clock", seconds)

    def stall(self, seconds):
        thread = self.current
        in_all = thread.stalled_for + seconds
        self._stalled += 1
        self.block(STALL, seconds)
        self._stalled -= 1
        thread.stalled_for = in_all
        if handler := thread.signal_handler:
            thread.signal_handler = None
            handler()

    def until(self, done, timeout):
        """Wait for a condition, and return whether it came true. ``done`` must not call the SDK."""
        if done():
            return True
        thread = self.current
        self._watches[thread] = done
        self.block("a condition of the scenario", timeout)
        self._watches.pop(thread, None)
        return bool(done())

    def preempt(self):
        """Perhaps let another thread go first."""
        if self.is_running and self._runnable and not self.runs_alone and self.dice.random() < self._preemption:
            self._runnable.append(self.current)
            self._switch()

    def call_later(self, delay, callback):
        """Return a list. Clearing it cancels the call."""
        timer = [callback]
        heapq.heappush(self._timers, (self.now + delay, next(self._numbers), timer))
        return timer

    def note(self, text):
        """Record that something happened which the rest of the world can see."""
        self.events += 1
        self.trace(text)

    def trace(self, text):
        if self.is_running and self._tracing:
            who = f"{self.current.name}#{self.current.ident}" if self.current else "-"
            print(f"{self.now - START:11.6f}  {who:26} {text}")

    def fail(self, text):
        """End the seed. This raises nothing, since the SDK would catch it."""
        if not self.is_running:
            return
        self.trace(f"FAILS: {text}")
        for thread in self.threads:
            self.trace(f"    {thread.name}#{thread.ident} waits for {thread.blocked_on} at {place(thread)}")
        self.failure = self.failure or text
        if self.current:
            self._switch()

    # Running them

    def _run_thread(self, thread):
        try:
            thread.run()
        except BaseException as error:
            self.trace(traceback.format_exc())
            self.fail(f"{thread.name} died of {error!r}")
        self.note("ends")
        self.threads.remove(thread)
        thread.finish()

    def _switch(self):
        loop = asyncio._get_running_loop()  # asyncio keeps this for each real thread, and there is only one.
        asyncio._set_running_loop(None)
        self._hub.switch()
        asyncio._set_running_loop(loop)
        self._require_running()

    def _require_running(self):
        if not self.is_running:
            raise greenlet.GreenletExit

    def _resume(self, thread):
        self.current = thread
        thread.greenlet.switch()
        self.current = None

    def _step(self):
        if self._runnable:
            self._resume(self._runnable.pop(int(self.dice.random() * len(self._runnable))))
            return
        for thread, done in self._watches.items():
            if done():
                self.wake(thread)
        if not self._runnable:
            self._advance_clock()

    def _advance_clock(self):
        timers = self._timers
        while timers and not timers[0][2]:
            heapq.heappop(timers)
        if not timers or self.now > START + LONGEST_RUN:
            self.fail("the run hangs")
            return
        if timers[0][0] > self.now + MOMENT and not self._has_rested and self.is_at_rest():
            self._has_rested = True
            if self.dice.random() < self._chance_at_rest:
                self._at_rest()
                return
        self._has_rested = False
        self.now = max(self.now, timers[0][0])
        while timers and timers[0][0] <= self.now:
            for callback in heapq.heappop(timers)[2].copy():
                callback()

    def is_at_rest(self):
        return not self._runnable and not self._stalled and not self.failure

    def run_alone(self, thread):
        """Wake a thread, and run it without a stall until it blocks. Return whether it did anything visible."""
        events = self.events
        self.runs_alone = thread
        self.wake(thread)
        self._resume(self._runnable.pop())
        self.runs_alone = None
        return self.events != events

    def _end_threads(self):
        """From now on every wait raises, so that the threads that are left unwind."""
        self.is_running = False
        for thread in self.threads.copy():
            if thread.greenlet:  # Otherwise it never began.
                self._resume(thread)
        asyncio._set_running_loop(None)
        self.main = None
        self.threads.clear()
        self._runnable.clear()
        self._timers.clear()
        self._watches.clear()


def is_in_the_sdk(frame):
    return frame.f_globals.get("__name__", "").startswith("laichat_client.")


def place(thread):
    """Return the SDK's innermost functions on a thread's stack."""
    frame = sys._getframe() if thread is sim.current else thread.greenlet.gr_frame
    found = []
    while frame and len(found) < 4:
        if is_in_the_sdk(frame):
            module = frame.f_globals["__name__"].rpartition(".")[2]
            found.append(f"{module}.py:{frame.f_lineno} {frame.f_code.co_name}")
        frame = frame.f_back
    return " < ".join(found) or "the scenario"


def require(holds, failure):
    if not holds:
        sim.fail(failure)


sim = Scheduler()

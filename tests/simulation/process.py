"""Turns this process into a simulated one. That cannot be undone, so the simulation never shares pytest's."""

import _thread
import asyncio
import collections
import concurrent.futures.thread
import copy
import gc
import importlib
import itertools
import logging
import os
import queue
import random
import sys
import threading
import time
import types
import uuid
import weakref

import grpc
import tenacity  # noqa: F401 - the SDK imports it late, which must not fall into one seed and not the next.
from google.protobuf.internal import well_known_types

from . import kernel, stand_ins
from .scheduler import sim
from .stalls import rewrite_on_import, stalls
from .wake_ups import wake_for_nothing

_EPOCH = 1_700_000_000
_CONTAINERS = (dict, list, set, collections.deque, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)

_ids = random.Random()
_saved_state = []
_caches = []


class _LogToTrace(logging.Handler):
    def handle(self, record):
        sim.note(f"logs {record.levelname}: {record.getMessage()}")
        stand_ins.require_no_lock("logs")
        sim.sleep(sim.dice.choice([0, 0.005]))  # An application's handler may write to a slow place.


def install():
    """Replace all that the SDK could learn the time or get a thread from, and only then import it."""
    assert "laichat_client" not in sys.modules
    _replace_threads()
    _replace_clocks()
    uuid.uuid4 = lambda: uuid.UUID(int=_ids.getrandbits(128), version=4)
    os.urandom = _ids.randbytes
    kernel.install(_is_rewritten)
    sys.unraisablehook = lambda unraisable: sim.fail(f"Python ignored {unraisable.exc_value!r}")

    rewrite_on_import(_is_rewritten)
    importlib.import_module("laichat_client")
    seen = set()
    for name, module in sys.modules.copy().items():
        if _is_rewritten(name):
            _save(vars(module), seen)
    log = logging.getLogger("laichat_client")
    log.setLevel(logging.INFO)
    log.addHandler(_LogToTrace())

    # The collector would run finalizers at a point that depends on the seeds before.
    gc.disable()
    gc.collect()
    gc.freeze()


def run(seed, scenario, tracing):
    """Run a scenario on the main thread, and return its failure or ``None``."""
    random.seed(seed)  # tenacity's jitter.
    _ids.seed(seed)
    stalls.begin(seed)
    concurrent.futures.ThreadPoolExecutor._counter = itertools.count().__next__  # It numbers the threads' names.
    main = stand_ins.Thread(target=scenario, name="main")
    main.is_the_sdks = False
    failure = sim.run(seed, main, wake_for_nothing, tracing)
    dial_with(None)
    _collect_all_garbage()
    failure = failure or _find_leak()
    _restore()
    if failure:
        gc.collect()
        gc.freeze()  # What a failed seed has left behind is no leak of the next one.
    return failure


def dial_with(open_channel):
    grpc.insecure_channel = open_channel


def _collect_all_garbage():
    """Collect until nothing is found: one pass can leave garbage for the next, which would look like a leak."""
    while gc.collect():
        pass


def _find_leak():
    """The scenario has ended, so only a global of the SDK's can still hold on to anything."""
    models = sys.modules["laichat_client"].Topic, sys.modules["laichat_client"].Message
    if any(isinstance(one, models) for one in gc.get_objects()):  # That leaves out what was frozen after the import.
        return "a global keeps a closed subscription or client alive"
    return None


def _is_rewritten(module):
    return module.startswith("laichat_client._") and "pb2" not in module


def _replace_threads():
    real_main = threading.main_thread()
    # Event, Semaphore, Queue and Future are built from these, and so follow.
    threading.Thread = stand_ins.Thread
    threading.Lock = stand_ins.Lock
    threading.RLock = stand_ins.RLock
    threading.Condition = stand_ins.Condition
    threading.current_thread = lambda: sim.current or real_main
    threading.main_thread = lambda: sim.main if sim.current else real_main
    threading.get_ident = lambda: threading.current_thread().ident
    _thread.start_new_thread = lambda target, args: stand_ins.Thread(target=target, args=args).start()
    queue.SimpleQueue = queue._PySimpleQueue
    concurrent.futures.thread._global_shutdown_lock = stand_ins.Lock()
    asyncio.new_event_loop = stand_ins.EventLoop
    asyncio.events.new_event_loop = stand_ins.EventLoop


def _replace_clocks():
    time.monotonic = sim.read_clock
    time.perf_counter = sim.read_clock
    # The SDK's clock is built to escape patches of the time module, so replace its module instead.
    clock = types.ModuleType("laichat_client._process.clock")
    clock.monotonic = sim.read_clock
    sys.modules[clock.__name__] = clock
    time.time = lambda: _EPOCH + sim.now
    time.sleep = sim.sleep
    threading._time = sim.read_clock
    queue.time = sim.read_clock
    well_known_types.Timestamp.GetCurrentTime = lambda stamp: stamp.FromMicroseconds(int(time.time() * 1e6))


def _save(value, seen):
    """Note what the SDK's globals hold after the import, so that no seed inherits anything from the last."""
    if id(value) in seen or value is stalls.slow:
        return
    seen.add(id(value))
    if hasattr(value, "cache_clear"):
        _caches.append(value)
    elif isinstance(value, _CONTAINERS):
        _saved_state.append((value, copy.copy(value)))
        if isinstance(value, dict):
            for key, item in value.items():
                if key != "__builtins__":
                    _save(item, seen)
    elif hasattr(value, "__dict__") and (_is_the_sdks(type(value)) or isinstance(value, stand_ins.Lock)):
        _save(vars(value), seen)


def _is_the_sdks(kind):
    return kind.__module__ == "laichat_client" or _is_rewritten(kind.__module__)  # Public classes name the package.


def _restore():
    for container, content in _saved_state:
        container.clear()
        if isinstance(container, (list, collections.deque)):
            container.extend(content)
        else:
            container.update(content)
    for cache in _caches:
        cache.cache_clear()

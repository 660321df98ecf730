"""What the SDK must do to live inside somebody else's process.

- ``clock``: a clock that a test's frozen time does not stop.
- ``signals``: a lock and a condition that survive Ctrl-C and signal handlers.
- ``threads`` and ``event_loop``: where blocking calls and async handlers run.
- ``greenlets``: what changes under gevent.
- ``fork``: closing every channel around ``os.fork()``. Read it before the three files that cover the rest of forking.
  ``grpc_core`` starts gRPC, ``fork_watch`` finds forks that ran no hook, and ``native_threads`` keeps a child from
  aborting.
"""

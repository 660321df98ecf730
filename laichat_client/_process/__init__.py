"""Living inside a process: the clock, fork, signals, gevent and the event loop."""

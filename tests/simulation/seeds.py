"""The seeds that once failed, which ``make test`` always runs."""

ONCE_FAILED = [
    "batches:22",  # A backfill from the beginning missed sequence 1, which was posted between its first two calls.
    "forks:235",  # Threads that forked during the first connection kept the gate closed on each other.
    "all_topics:5",  # A thread in drain() took the wake-up of a thread in get().
]

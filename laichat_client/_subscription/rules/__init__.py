"""What a subscription does, and when. Nothing here waits or does I/O, so it is tested with plain values."""

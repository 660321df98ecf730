"""A backoff for tests on a fake clock."""

from laichat_client import Backoff


class SteadyBackoff(Backoff):
    """The same pauses without jitter."""

    def delay(self, failures):
        return min(self.initial * 2 ** (failures - 1), self.maximum)

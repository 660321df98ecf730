"""One topic's deliveries: the queue, the ledger and two threads. ``state`` tells how they fit together."""

from .arrivals import Arrivals
from .facade import Subscription, SubscriptionStats
from .lifecycle import close_all, running
from .options import SubscriptionOptions
from .state import State

__all__ = ["Arrivals", "State", "Subscription", "SubscriptionOptions", "SubscriptionStats", "close_all", "running"]

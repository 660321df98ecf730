from functools import cache

from laichat_client import Client


@cache
def get_client() -> Client:
    """One client for the process. Commands that never call this need no token."""
    return Client.from_env(timeout=5)  # Below gunicorn's timeout.

from functools import cache

from laichat_client import Client


@cache
def get_client() -> Client:
    """One client for the process. It is made on first use, so that ``makemigrations`` needs no chat settings."""
    return Client.from_env(timeout=5)  # Below gunicorn's timeout.

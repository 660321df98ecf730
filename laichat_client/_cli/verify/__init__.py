"""``laichat verify``: does a server do what the SDK assumes?"""

from .command import verify

__all__ = ["verify"]

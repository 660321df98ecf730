"""Handlers and their scheduling, on top of ``Client`` and ``Subscription``."""

from .facade import Agent

__all__ = ["Agent"]

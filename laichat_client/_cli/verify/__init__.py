"""``laichat verify``: does a server do what the SDK assumes?

``assumptions`` lists what is assumed. Each assumption has a **check**, in ``call_checks`` or ``stream_checks``, which
returns a **finding**. The checks of one run share a ``Trial``, and ``command`` prints their findings.
"""

from .command import verify

__all__ = ["verify"]

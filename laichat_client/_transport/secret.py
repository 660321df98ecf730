"""The base of every object that holds a token or a private key."""

from __future__ import annotations

from typing import NoReturn, TypeVar

_SecretT = TypeVar("_SecretT", bound="Secret")


class Secret:
    """Refuses to be pickled, since pickles end up in task queues, caches and files.

    Copying stays within the process, and frameworks do it to their settings. It returns the object itself.
    """

    __slots__ = ()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"cannot pickle a {type(self).__name__}, since it holds a secret; "
            "let each process read its own settings, as with Client.from_env() or a FileToken"
        )

    def __copy__(self: _SecretT) -> _SecretT:
        return self

    def __deepcopy__(self: _SecretT, memo: object) -> _SecretT:
        return self

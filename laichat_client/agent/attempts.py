"""What becomes of a job when its handler returns or raises."""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections.abc import Callable, Iterator
from time import monotonic

from ..client import Client
from ..errors import ChatError, HandlerError, ReplyDepthError, TokenError
from ..retry import Backoff
from ..text import printable
from ..transience import worth_retrying
from .directory import Directory
from .routing import Handlers, finished
from .schedule import Job

log = logging.getLogger(__name__)

DOUBTFUL_OUTAGE_GRACE = 30.0


class Attempts:
    def __init__(self, client: Client, handlers: Handlers, limit: int, retry: Backoff) -> None:
        self._transport = client._transport
        self._handlers = handlers
        self._limit = limit
        self._retry = retry

    def make(self, job: Job, directory: Directory, stopping: Callable[[], bool]) -> float | None:
        """Try the job once. Return ``None`` if it is processed, or the seconds until the next try.

        Raises ``HandlerError`` when nothing is left to try.
        """
        try:
            if job.error is not None and self._handlers.on_error is not None:
                finished(self._handlers.on_error(job.delivery._for_another_attempt("error"), job.error))
                return None
            delivery = job.delivery._for_another_attempt("reply") if job.failures or job.outages else job.delivery
            # The choice is kept: asked again, a predicate could disown the message that its handler failed on.
            if job.handler is None:
                job.handler = self._handlers.choose(delivery, job, directory)
            if job.handler is not None:
                if stopping():  # Choosing may have taken a while.
                    return 0.0
                finished(job.handler(delivery))
            return None
        except Exception as raised:
            error = raised
        except asyncio.CancelledError as cancelled:  # From asyncio.run() in a handler; it is no Exception.
            error = RuntimeError("the handler's asyncio task was cancelled")
            error.__cause__ = cancelled
        if any(isinstance(cause, ReplyDepthError) for cause in _causes(error)):
            log.warning("left %r unanswered: %s", job.delivery, _describe(error))
            return None
        # A client that is closed under a handler is no fault of the message either.
        if self._transport.closed or any(self._is_outage(cause, job) for cause in _causes(error)):
            job.outages += 1
            level = logging.WARNING if job.outages == 1 else logging.INFO
            log.log(level, "%r waits for the chat service: %s", job.delivery, _describe(error))
            return self._retry.delay(job.outages)
        return self._after_failure(job, error) or self.make(job, directory, stopping)

    def _is_outage(self, error: BaseException, job: Job) -> bool:
        if not isinstance(error, ChatError):
            return False
        if isinstance(error, TokenError) or worth_retrying(error):
            return True
        # What a subscription would outlive, such as INTERNAL, may also be this message's own fault.
        now = monotonic()
        if not self._transport.tolerance().is_transient(error, now):
            return False
        job.doubtful_since = job.doubtful_since or now
        return now - job.doubtful_since < DOUBTFUL_OUTAGE_GRACE

    def _after_failure(self, job: Job, error: Exception) -> float | None:
        """Return the pause before the next attempt, or ``None`` when it is the turn of ``on_error``."""
        if job.error is not None:
            raise _handler_error(job, "on_error", error) from error
        job.failures += 1
        if job.failures < self._limit:
            log.warning("attempt %d of %d at %r failed: %s", job.failures, self._limit, job.delivery, _describe(error))
            return self._retry.delay(job.failures)
        if self._handlers.on_error is None:
            raise _handler_error(job, "the handler", error) from error
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.error("gave up on %r, which goes to on_error: %s\n%s", job.delivery, _describe(error), frames)
        job.error = error
        return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Look through ``raise ... from``, as handlers wrap the SDK's errors in their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__


def _describe(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}")  # It may quote a message.


def _handler_error(job: Job, culprit: str, error: Exception) -> HandlerError:
    message = job.delivery.message
    failure = HandlerError(
        f"{culprit} failed on message {message.id} (sequence {message.sequence} of {job.lane.slug!r}), "
        f"which stays unacknowledged: {_describe(error)}"
    )
    failure.message = message
    return failure

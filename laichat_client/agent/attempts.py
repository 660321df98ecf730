"""What becomes of a job when its handler returns or raises."""

from __future__ import annotations

import logging

from ..client import Client
from ..errors import OUTAGE_ERRORS, HandlerError, ReplyDepthError
from ..retry import Backoff
from ..text import printable
from .directory import Directory
from .routing import Handlers, finished
from .schedule import Job

log = logging.getLogger(__name__)


class Attempts:
    def __init__(self, client: Client, handlers: Handlers, limit: int, retry: Backoff) -> None:
        self._client = client
        self._handlers = handlers
        self._limit = limit
        self._retry = retry

    def make(self, job: Job, directory: Directory) -> float | None:
        """Try the job once. Return ``None`` if it is processed, or the seconds until the next try.

        Raises ``HandlerError`` when nothing is left to try.
        """
        try:
            if job.failures < self._limit:
                again = job.failures or job.outages
                self._handlers.run(
                    job.delivery._for_another_attempt("reply") if again else job.delivery, job, directory
                )
            elif self._handlers.on_error and job.error:
                finished(self._handlers.on_error(job.delivery._for_another_attempt("error"), job.error))
        except ReplyDepthError as error:
            log.warning("left %r unanswered: %s", job.delivery, error)
        except Exception as error:
            # A client that is closed under a handler is no fault of the message either.
            if _is_outage(error) or self._client._transport.closed:
                return self._after_outage(job, error)
            return self._after_failure(job, error, directory)
        return None

    def _after_outage(self, job: Job, error: Exception) -> float:
        job.outages += 1
        level = logging.WARNING if job.outages == 1 else logging.INFO
        log.log(level, "%r waits for the chat service: %s", job.delivery, _describe(error))
        return self._retry.delay(job.outages)

    def _after_failure(self, job: Job, error: Exception, directory: Directory) -> float | None:
        if job.failures == self._limit:
            raise _handler_error(job, "on_error", error) from error
        job.failures += 1
        job.error = error
        log.warning("attempt %d of %d at %r failed: %s", job.failures, self._limit, job.delivery, _describe(error))
        if job.failures < self._limit:
            return self._retry.delay(job.failures)
        if self._handlers.on_error is None:
            raise _handler_error(job, "the handler", error) from error
        return self.make(job, directory)


def _is_outage(error: BaseException | None) -> bool:
    """Look through ``raise ... from``, as handlers wrap the SDK's errors in their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OUTAGE_ERRORS):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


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

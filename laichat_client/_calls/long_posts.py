"""Post a text in parts, so that exactly one text finishes under its idempotency key.

A *writer* is one call that posts the text. There can be several: a handler runs again after a crash, or two replicas
answer one message. Their texts may differ, since a model does not repeat itself.

The head takes the post's key, so a second writer finds it. All last parts under that key share another
key, so only one text can finish. No writer waits for another. A writer that finds a head goes on as follows:

    the head's text is finished       return that text
    its parts so far are this text's  post the rest
    this text fits in one part        post it under that head, as part 1 of 1
    otherwise                         start a new head, under the next key

A restore of the database can remove parts while the rest are being posted. The writer then starts again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from .._process.clock import monotonic
from .._texts import cutting, marks
from .._texts.joining import Joiner, replaced
from .._texts.marks import Part
from .._transport.scope import Scope
from ..errors import (
    ChatError,
    FailedPreconditionError,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    RpcError,
    UnavailableError,
)
from ..models import Message, PostResult
from . import keys, texts
from .service import Post, Service

TOO_LONG = (InvalidArgumentError, MessageTooLargeError)
"""What a server may answer to a long post. It need not say that the length is the reason."""

_MOST_STARTS = 4


class _PartsLost(Exception):
    """A restore has removed parts that were posted."""


class LongPost:
    """One call that posts a text, after the server has refused it whole or has answered with a head."""

    def __init__(
        self, service: Service, post: Post, scope: Scope, parent_of_head: Callable[[ChatError], str | None]
    ) -> None:
        """``parent_of_head`` is given the server's refusal, and raises if there is no room for parts."""
        self._service = service
        self._post = post
        self._scope = scope
        self._time_for_a_part = scope.deadline - monotonic()
        self._parent_of_head = functools.cache(parent_of_head)
        self._refusal: ChatError | None = None  # The server's refusal of the whole text, once that was tried.
        self._ways = list(cutting.ways_to_cut(post.content))  # A way is removed when the server refuses its head.
        self._can_be_cut = bool(self._ways)
        self._last_key = keys.last_part_key(post.key)

    def after_refusal(self, refusal: ChatError) -> PostResult:
        self._refusal = refusal
        return self.after_head(None)

    def after_head(self, head: Message | None) -> PostResult:
        for _ in range(_MOST_STARTS):
            try:
                return self._post_from(head)
            except _PartsLost:
                head = None
        raise UnavailableError("the service keeps losing the parts of a long text")

    def _post_from(self, head: Message | None) -> PostResult:
        head_key = self._post.key
        while True:
            found = PostResult(head, duplicated=True) if head else self._post_head(head_key)
            head = found.message
            if not marks.is_head(head):  # An earlier text that needed no parts has the key.
                return found
            result = self._resume(head) if found.duplicated else self._post_rest(head, self._ways[0][1:])
            if result is not None:
                return result
            head = None
            head_key = keys.next_key(head_key)

    def _post_head(self, key: str) -> PostResult:
        """Post ever smaller first parts, until the server takes one."""
        # Without a refusal, the first post found an earlier head, so the server never judged this text's length. A
        # restore has since removed parts. The text may fit in one message, so try that first.
        if self._refusal is None:
            try:
                return self._service.post(self._post._replace(key=key), self._scope)
            except TOO_LONG as refusal:
                self._refusal = refusal
        while self._ways:
            parent_id = self._parent_of_head(self._refusal)
            post = self._post._replace(content=self._ways[0][0].content(), key=key, parent_id=parent_id)
            try:
                result = self._service.post(post, self._scope)
            except TOO_LONG:
                del self._ways[0]
                continue
            if not result.duplicated and not marks.is_head(result.message):
                raise RpcError("the server has changed the mark of a long text's first part", "DATA_LOSS")
            return result
        if self._can_be_cut and isinstance(self._refusal, InvalidArgumentError):
            size = len(self._post.content)
            advice = f"the server refused a post of {size:,} characters, whole and in up to {cutting.MAX_PARTS} parts"
            raise InvalidArgumentError(self._refusal.details, advice=advice)
        raise self._refusal

    def _resume(self, head: Message) -> PostResult | None:
        """Go on under a head that was there already. Return ``None`` if this text needs a head of its own."""
        joiner = Joiner()
        stored: dict[int, Message] = {}
        for message in texts.read_text(self._service, head, self._scope):
            text = joiner.add(message)
            if text is not None and text.id == head.id:
                return _result(head, text.content, duplicated=True)
            if (part := marks.part_of(message)) and not part.is_last:
                stored[part.number] = message
        for parts in self._ways:
            if all(_holds(stored[part.number], part) for part in parts[:-1] if part.number in stored):
                missing = [part for part in parts if part.is_last or part.number not in stored]
                if result := self._post_rest(head, missing):
                    return result
                break
        if self._refusal is None:
            try:
                return self._post_rest(head, [Part(1, True, self._post.content)])
            except TOO_LONG as refusal:
                self._refusal = refusal
        return None

    def _post_rest(self, head: Message, parts: list[Part]) -> PostResult | None:
        """Post these parts under the head. Return ``None`` if another text has taken the place of one."""
        for part in parts[:-1]:
            result = self._post_part(head, part, keys.part_key(head.id, part.number))
            if result.duplicated and not _holds(result.message, part):
                return None
        last = self._post_part(head, parts[-1], self._last_key)
        return self._read_back(head, last)

    def _post_part(self, head: Message, part: Part, key: str) -> PostResult:
        # The last part of another text may have the key, under that text's head.
        post = Post(head.topic_id, part.content(), key, head.id, any_parent=part.is_last)
        # Each part gets the caller's timeout anew. Otherwise a long text would never get through a slow link.
        self._scope = self._scope._replace(deadline=monotonic() + self._time_for_a_part)
        try:
            return self._service.post(post, self._scope)
        except (NotFoundError, FailedPreconditionError, InvalidArgumentError):
            # The proto does not say which of these a missing parent gets.
            if part.number > 1 and not self._exists(head):
                raise _PartsLost from None
            raise

    def _exists(self, message: Message) -> bool:
        try:
            self._service.get_message(message.id, self._scope)
        except NotFoundError:
            return False
        return True

    def _read_back(self, own_head: Message, last: PostResult) -> PostResult:
        """Return the text that this last part finishes, which may be another writer's."""
        is_own_head = last.message.reply_to_message_id == own_head.id
        head = own_head if is_own_head else texts.head_of(self._service, last.message, self._scope)
        if head is not None:

            def read_parts(part: Message) -> list[Message]:
                return list(texts.parts_under(self._service, head, self._scope, before=part.sequence))

            joiner = Joiner(read_parts)
            joiner.add(head)
            text = joiner.add(last.message)
            if text is not None and text.id == head.id:
                return _result(head, text.content, last.duplicated)
        # A restore has removed an earlier part, so this last part finishes nothing, but it holds the key. Every writer
        # sees that, and moves to the same next key. If the last part is gone too, its key is free again. Keep it then,
        # since the other writers still use it.
        if self._exists(last.message):
            self._last_key = keys.next_key(self._last_key)
        raise _PartsLost


def _holds(message: Message, part: Part) -> bool:
    return message.content.rstrip() == part.content().rstrip()  # A server may trim what it stores.


def _result(head: Message, content: str, duplicated: bool) -> PostResult:
    """Return the whole text with the head's sequence. A wait for replies starts there, and so sees all the parts."""
    return PostResult(replaced(head, content=content), duplicated)

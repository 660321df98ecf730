"""What the filters need to know beyond the message itself.

That is the agent's names, who wrote a message's parent, and for how long agents have been answering each other in a
conversation. The first two can take a call, so they are cached.
"""

from __future__ import annotations

import copy
import logging
import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from .._calls import texts
from .._calls.service import Service, names_of
from .._process.clock import monotonic
from .._texts import commands, marks, mentions
from .._texts.joining import replaced
from .._transport.scope import Interrupt, Scope
from ..errors import ChatError, ConfigError, NotFoundError
from ..models import Message

log = logging.getLogger("laichat_client.agent")

# The most parents, and the most conversations' counts, to keep.
REMEMBERED = 10_000
# After this many replies from other agents to this one, with no person in between, a conversation is a runaway.
LOOP_LIMIT = 50
# The least time between two reads of the agent's names, so that a flood of mentions does not become a flood of calls.
_NAME_LOOKUP_SPACING = 0.1


class Parent(NamedTuple):
    """What is remembered of a message, in case a reply to it comes."""

    author_id: str
    delegated_to: str | None
    is_head: bool
    head_id: str | None
    """If it has the mark of a later part: the message that it stands under."""


class Directory:
    """Answers the filters' questions. Any thread may use it.

    If a lookup fails, it raises, and the attempt is retried. A guess could send the message to the wrong handler, or to
    none.
    """

    def __init__(self, service: Service, interrupt: Interrupt) -> None:
        self._service = service
        self._interrupt = interrupt
        self._names_read_at = monotonic()
        self._me = service.me(self._scope())
        self.author_id = self._me.author_id
        self._names_failure: ChatError | None = None
        self._names_failed_at = 0.0
        self._names_lock = threading.Lock()
        self._parents: OrderedDict[str, Parent] = OrderedDict()
        self._agent_exchanges: OrderedDict[str, int] = OrderedDict()
        self._lock = threading.Lock()

    def _scope(self) -> Scope:
        """Return the scope of a lookup, which ends at the client's timeout and does not wait out an outage.

        A job keeps its slot during a lookup. If lookups waited, they would soon hold every slot, and messages that need
        no lookup could not run either.
        """
        return self._service.transport.scope(interrupt=self._interrupt)

    @property
    def name(self) -> str:
        """A name by which people can mention the agent, or an empty string if its profile has none."""
        return next(filter(str.strip, names_of(self._me)), "")

    def require_name(self) -> None:
        """Raise ``ConfigError`` if the agent has no name.

        Such an agent would recognise no mention, and would mark each one as processed without an answer.
        """
        if not self.name:
            raise ConfigError(
                "a handler waits for the agent's name, but its profile has no agent id, display name or alias; "
                "give it a name with client.update_profile(display_name=...)"
            )

    def is_task(self, message: Message) -> bool:
        """Whether the message is delegated to this agent."""
        delegation = message.delegation
        return delegation is not None and delegation.target_author_id == self.author_id

    def is_mentioned(self, message: Message, taken_at: float) -> bool:
        text = mentions.prose(message.content)
        if not text:
            return False
        if mentions.mentions(text, [self._me.agent_id]):  # This name never changes, so it takes no call.
            return True
        names = self._names_since(taken_at)
        self.require_name()  # The name may have been erased since the start, or the handler added since.
        return mentions.mentions(text, names)

    def command_for_me(self, message: Message, taken_at: float) -> commands.Command | None:
        text = message.content
        names = []
        if commands.may_be_addressed(text):
            names = self._names_since(taken_at)
            self.require_name()
        command = commands.parse(text, names)
        return command if command and command.is_for_me else None

    def _names_since(self, taken_at: float) -> list[str]:
        """Return the agent's names, read after the time at which a message was taken from the subscription.

        A person may rename the agent, and mention the new name at once. A cache with a fixed lifetime would miss that
        mention. Names that were read after a message came are right for it, and for all that came before it. So one
        call serves all the jobs that are waiting.
        """
        began = monotonic()
        with self._names_lock:
            if self._names_read_at <= taken_at:
                self._read_names(began)
        return names_of(self._me)

    def _read_names(self, wanted_since: float) -> None:
        # If another worker's call failed while this one waited for the lock, raise that error too. Otherwise the
        # workers would each wait for a timeout, one after the other.
        if self._names_failure and self._names_failed_at > wanted_since:
            raise copy.copy(self._names_failure)
        time.sleep(max(self._names_read_at + _NAME_LOOKUP_SPACING - monotonic(), 0))
        asked_at = monotonic()
        try:
            self._me = self._service.me(self._scope())
        except ChatError as error:
            self._names_failure = error
            self._names_failed_at = monotonic()
            raise
        self._names_read_at = asked_at

    def remember(self, message: Message) -> Parent:
        """Cache a message, so that a later reply to it takes no call. The dispatcher passes in every message."""
        delegation = message.delegation
        part = marks.part_of(message)
        parent = Parent(
            message.author_id,
            delegated_to=delegation.target_author_id if delegation else None,
            is_head=part is not None and part.is_head,
            head_id=message.reply_to_message_id if part and not part.is_head else None,
        )
        with self._lock:
            self._parents[message.id] = parent
            if len(self._parents) > REMEMBERED:
                self._parents.popitem(last=False)
        return parent

    def fetch(self, message_id: str) -> Message:
        """Ask the service for a message. A stop interrupts the call."""
        return self._service.get_message(message_id, self._scope())

    def whole_text(self, message: Message) -> Message:
        """Return the text that a last part finishes, and any other message as it is."""
        return texts.joiner(self._service, self._scope).add(message) or message

    def under_head(self, message: Message) -> Message:
        """Make a reply to a later part of a long text a reply to its head.

        ``reply`` returned the head's id, so that is the id which the application compares parents with.
        """
        if message.reply_depth < 2:  # A later part is a reply itself.
            return message
        part = self._parent(message.reply_to_message_id)
        head = self._parent(part.head_id) if part else None
        # Only a head's own author can add to its text. Otherwise an agent could collect a "yes" for another's question.
        if part and head and head.is_head and head.author_id == part.author_id:
            return replaced(message, reply_to_message_id=part.head_id)
        return message

    def own_parent(self, message: Message) -> Parent | None:
        """Return the message's parent, if the agent wrote it."""
        parent = self._parent(message.reply_to_message_id)
        return parent if parent and parent.author_id == self.author_id else None

    def _parent(self, message_id: str | None) -> Parent | None:
        if message_id is None:
            return None
        try:
            return self._parents.get(message_id) or self.remember(self.fetch(message_id))
        except NotFoundError:
            return None

    # Runaways. The depth limit ends a loop in which two agents answer each other once. But if each answers twice, their
    # messages double at every level, and there would be a million by then. So such exchanges are counted as well.

    def person_spoke(self, message: Message) -> None:
        """Start the conversation's count again."""
        if self._agent_exchanges:
            with self._lock:
                self._agent_exchanges.pop(message.root_message_id, None)

    def is_runaway(self, message: Message) -> bool:
        return self._agent_exchanges.get(message.root_message_id, 0) >= LOOP_LIMIT

    def count_exchange(self, message: Message) -> None:
        """Count another agent's message for which ``on_message`` is about to run, if it replies to this agent."""
        if self.own_parent(message) is None:
            return
        root = message.root_message_id
        with self._lock:
            count = self._agent_exchanges.pop(root, 0) + 1
            self._agent_exchanges[root] = count  # At the end, so that idle conversations are forgotten first.
            if len(self._agent_exchanges) > REMEMBERED:
                self._agent_exchanges.popitem(last=False)
        if count == LOOP_LIMIT:
            log.warning(
                "agents have answered each other %d times under message %s; ignoring them there until a person speaks",
                count,
                root,
            )

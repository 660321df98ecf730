"""What filters need to know beyond the message itself: the agent's names, and who wrote a parent."""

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

REMEMBERED = 10_000
LOOP_LIMIT = 50
_NAME_LOOKUP_SPACING = 0.1  # A flood of mentions must not become a flood of calls.


class Parent(NamedTuple):
    author_id: str
    delegated_to: str | None
    is_head: bool
    head_id: str | None
    """If it has the mark of a later part: the message that it stands under."""


class Directory:
    """Any thread may use it. A lookup that fails raises, so that no message is misrouted."""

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
        """Lookups wait out no outage, or messages that need one would take every worker."""
        return self._service.transport.scope(interrupt=self._interrupt)

    @property
    def name(self) -> str:
        """A name by which people can mention the agent, or an empty string if its profile has none."""
        return next(filter(str.strip, names_of(self._me)), "")

    def require_name(self) -> None:
        """Without a name the agent would recognise no mention, and would acknowledge each one unanswered."""
        if not self.name:
            raise ConfigError(
                "a handler waits for the agent's name, but its profile has no agent id, display name or alias; "
                "give it a name with client.update_profile(display_name=...)"
            )

    def is_task(self, message: Message) -> bool:
        """Whether the message is delegated to this agent."""
        delegation = message.delegation
        return delegation is not None and delegation.target_author_id == self.author_id

    def is_mentioned(self, message: Message, arrived_at: float) -> bool:
        text = mentions.prose(message.content)
        if not text:
            return False
        if mentions.mentions(text, [self._me.agent_id]):  # The one name that never changes.
            return True
        names = self._names_since(arrived_at)
        self.require_name()  # The name may have been erased since the start, or the handler added since.
        return mentions.mentions(text, names)

    def command_for_me(self, message: Message, arrived_at: float) -> commands.Command | None:
        text = message.content
        names = []
        if commands.may_be_addressed(text):
            names = self._names_since(arrived_at)
            self.require_name()
        command = commands.parse(text, names)
        return command if command and command.is_for_me else None

    def _names_since(self, arrived_at: float) -> list[str]:
        """Return the agent's names as they were after a message arrived."""
        began = monotonic()
        with self._names_lock:
            # A cache that merely expired would miss a message sent right after a rename. Names that
            # were read after a message arrived are right for it, and for all that arrived with it.
            if self._names_read_at <= arrived_at:
                self._read_names(began)
        return names_of(self._me)

    def _read_names(self, wanted_since: float) -> None:
        if self._names_failure and self._names_failed_at > wanted_since:
            raise copy.copy(self._names_failure)  # Otherwise each waiting worker would sit out its own timeout.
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

    # Agents that each answer twice double their messages at every level, long before the depth limit stops them.

    def person_spoke(self, message: Message) -> None:
        if self._agent_exchanges:
            with self._lock:
                self._agent_exchanges.pop(message.root_message_id, None)

    def is_runaway(self, message: Message) -> bool:
        return self._agent_exchanges.get(message.root_message_id, 0) >= LOOP_LIMIT

    def count_exchange(self, message: Message) -> None:
        """Note that ``on_message`` runs for another agent's message."""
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

"""All that the SDK assumes of the service. ``docs/service.rst`` has the same list, and a test compares the two."""

from __future__ import annotations

from typing import NamedTuple


class Assumption(NamedTuple):
    name: str
    statement: str
    breaks: str = ""
    """What goes wrong on a server that fails the check. Only the checked ones have it."""


READY = Assumption(
    "ready",
    "A stream begins with the ready marker, even in a quiet topic.",
    "Nobody can subscribe.",
)
REPLY_KEY = Assumption(
    "reply-key",
    "An idempotency key need not be a UUID: a reply's is reply- and 32 hex digits.",
    "Every reply and every task is refused.",
)
ECHO = Assumption(
    "echo",
    "A stream delivers its consumer's own posts, and each delivery has the subscription id.",
    "Healthy streams look dead and are cut, or nothing can be acknowledged.",
)
TAKEOVER = Assumption(
    "takeover",
    "A replaced stream ends with ABORTED.",
    "Two replicas of an agent both handle messages, or keep evicting each other.",
)
CURSOR = Assumption(
    "cursor",
    "A first subscription stores its cursor by the time of the ready marker, before any ACK. "
    "A replay begins within 2 seconds of the marker.",
    "A new consumer that reconnects before its first ACK loses messages.",
)
STALE_ACK = Assumption(
    "stale-ack",
    "An ACK with the id of a closed or replaced stream is refused, with any status.",
    "A replaced consumer can move the cursor past its successor's unfinished work.",
)
ACK = Assumption(
    "ack",
    "An ACK that leaves ready unset is accepted, at least on its stream's connection, and returns the cursor.",
    "Messages are handled again after every reconnect.",
)
ACK_REPEAT = Assumption(
    "ack-repeat",
    "The same ACK is accepted again.",
    "A lost answer or a slow consumer looks like a takeover, and messages are handled again.",
)
SAME_TEXT = Assumption(
    "same-text",
    "A known key with the same text returns the first message, as duplicated.",
    "A post that is retried is stored twice, or fails although it was stored.",
)
OTHER_TEXT = Assumption(
    "other-text",
    "A known key with other text also returns the first message.",
    "A handler that runs again and words its reply differently fails, or answers twice.",
)
CONTENT_LIMIT = Assumption(
    "content-limit",
    "A post that is too long gets INVALID_ARGUMENT, or gRPC's own error for a large request.",
    "A long answer looks like a fault of the service, and is retried in vain.",
)
HISTORY_BOUNDS = Assumption(
    "history-bounds",
    "History shows a post at once. Its bounds are exclusive, zero means unset, and the largest int64 is a bound.",
    "History, context and after= miss or repeat messages.",
)
HISTORY_LIMIT = Assumption(
    "history-limit",
    "History obeys a small limit, caps a large one without refusing it, and sets has_more if more follow.",
    "History, context and after= fail or end early.",
)
PROFILE = Assumption(
    "profile",
    "GetMyParticipant returns the ids that the token posts under, or NOT_FOUND until a profile is registered.",
    "An Agent cannot start, or does not know its own messages and mentions.",
)
ORDER = Assumption(
    "order",
    "Posts that are made at the same time are all delivered, in the order of their sequences.",
    "Consumers lose messages, and no client can prevent that.",
)

# These would take a second token, an outage, a change of the profile, or more messages.
UNCHECKED = (
    Assumption("key-scope", "Idempotency keys belong to their author, hold across topics, and never expire."),
    Assumption("aborted", "A stream ends with ABORTED only after a takeover."),
    Assumption("no-window", "A stream goes on delivering however many messages are unacknowledged."),
    Assumption("fresh-reads", "Every replica's History and GetMessage have each message that was delivered."),
    Assumption("permanence", "Only a restore removes or changes messages, and it takes cursors and keys back too."),
    Assumption(
        "sequences", "Sequences are 1 or more. History without a bound may have any order, so the SDK sets one."
    ),
    Assumption("content", "Content is stored as it was sent, apart from the spaces around it, and is at most 64 MiB."),
    Assumption("bad-text", "Blank text and text with NUL may get any status, so the SDK refuses them itself."),
    Assumption("replies", "A reply is in its parent's topic. One deeper than 20 may get any status."),
    Assumption("ids", "Ids are UUIDs in lower case. An unknown topic or message gets NOT_FOUND."),
    Assumption(
        "slugs", "No slug looks like a UUID. One with capitals may be refused, and is then tried in lower case."
    ),
    Assumption("identity", "An agent keeps its author id and its cursors when its token is replaced."),
    Assumption(
        "batches", "BatchGetParticipants may refuse or cut a large batch. An unknown id is missing or has no type."
    ),
    Assumption("roster", "SyncMyTopicMemberships removes the topics that are left out. A roster has its agents' ids."),
    Assumption("profile-fields", "RegisterSelfProfile erases the fields that are left out, and keeps the avatar."),
    Assumption(
        "outage",
        "Without its database, every call, GetTopic included, gets UNAVAILABLE, DEADLINE_EXCEEDED, "
        "RESOURCE_EXHAUSTED, INTERNAL, UNKNOWN or CANCELLED.",
    ),
    Assumption("connections", "A client may open a connection for each topic, and ping it every 310 seconds."),
    Assumption(
        "clock",
        "The clock behind created_at agrees with the client's. "
        "No message is over five minutes older than one with a lower sequence.",
    ),
)

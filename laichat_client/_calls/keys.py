"""The idempotency keys that the SDK derives. Servers have stored them, so no derivation may ever change."""

import hashlib


def reply_key(parent_id: str, step: str) -> str:
    return _derive("reply", f"{parent_id}:{step}")


def task_step(step: str, target_uuid: str) -> str:
    """Return the step in the ``reply_key`` of a task that ``ask`` posts."""
    return f"{step}:{target_uuid}"


def note_key(message_id: str, step: str, number: int) -> str:
    """The step keeps the notes of ``on_error`` apart from the handler's, since both count from 1."""
    return _derive("note", f"{message_id}:{step}:{number}")


def part_key(head_id: str, number: int) -> str:
    """Return the key of a part between the head and the last part."""
    return _derive("part", f"{head_id}:{number}")


def last_part_key(post_key: str) -> str:
    """Return the key of a last part. All writers of one post use the same, so only one of their texts can finish."""
    return _derive("last", post_key)


def next_key(key: str) -> str:
    """Return the key to try next, if this one is taken by another text's head, or by a last part that ends nothing."""
    return _derive("next", key)


def _derive(kind: str, source: str) -> str:
    return f"{kind}-{hashlib.sha256(source.encode()).hexdigest()[:32]}"

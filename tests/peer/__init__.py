"""Start the grpc-go peer server and steer it from Python."""

from __future__ import annotations

import json
import subprocess
import threading
from pathlib import Path
from typing import Any

import grpc


class Peer:
    """The server as a context manager. The token ``tok-NAME`` authenticates the agent ``NAME``."""

    def __init__(self, *flags: str) -> None:
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [str(Path(__file__).with_name("run")), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address: str = json.loads(self._process.stdout.readline())

    def __enter__(self) -> Peer:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def _do(self, do: str, **fields: object) -> Any:
        with self._lock:
            print(json.dumps({"do": do, **fields}), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())

    def topic(self, slug: str) -> str:
        """Create a topic and return its id; every other method takes that id."""
        return self._do("topic", slug=slug)

    def say(
        self,
        topic: str,
        count: int = 1,
        *,
        content: str = "",
        size: int = 200,
        gap: int = 0,
        author: str = "human",
        author_type: int = 1,
        reply_to: int = 0,
        age: float = 0,
    ) -> list[int]:
        """Post human messages and return their sequences. ``reply_to`` is a sequence, ``age`` is in seconds."""
        return self._do(
            "say",
            topic=topic,
            count=count,
            content=content,
            size=size,
            gap=gap,
            author=author,
            authortype=author_type,
            sequence=reply_to,
            age=age,
        )

    def drip(self, topic: str, count: int, every: float, size: int = 200) -> None:
        """Post one message every ``every`` seconds, in the background."""
        self._do("drip", topic=topic, count=count, seconds=every, size=size, author="human", authortype=1)

    def cursor(self, agent: str, topic: str) -> int:
        return self._do("cursor", agent=agent, topic=topic)

    def rewind(self, agent: str, topic: str) -> None:
        """Make the agent a known consumer whose backlog is the whole topic."""
        self._do("rewind", agent=agent, topic=topic)

    def restore(self, sequence: int) -> None:
        """Go back to a backup taken at this sequence, so that later ones are used again. Call it while ``down``."""
        self._do("restore", sequence=sequence)

    def size(self, topic: str) -> int:
        return self._do("size", topic=topic)

    def streams(self) -> int:
        return self._do("streams")

    def calls(self, method: str) -> int:
        return self._do("calls", method=method)

    def connections(self) -> int:
        """TCP connections accepted so far."""
        return self._do("connections")

    def fail(
        self,
        method: str,
        code: grpc.StatusCode,
        count: int = 1,
        *,
        details: str = "injected",
        after_commit: bool = False,
    ) -> None:
        """Fail the next calls; ``after_commit`` applies the call first and loses its reply."""
        self._do("fail", method=method, code=code.value[0], count=count, details=details, aftercommit=after_commit)

    def database(self, code: grpc.StatusCode) -> None:
        """Give every new call this status, as while the database is down; ``OK`` ends that. Streams stay open."""
        self._do("database", code=code.value[0])

    def delay(self, method: str, seconds: float) -> None:
        self._do("delay", method=method, seconds=seconds)

    def revoke(self, token: str) -> None:
        self._do("revoke", token=token)

    def end_streams(self, code: grpc.StatusCode, details: str = "injected") -> None:
        """End every open stream with this status; ``OK`` is a clean EOF."""
        self._do("end_streams", code=code.value[0], details=details)

    def reset(self) -> None:
        """Close every connection with a TCP reset."""
        self._do("reset")

    def down(self) -> None:
        """Reset every connection and drop new ones until ``up``."""
        self._do("down")

    def up(self) -> None:
        self._do("up")

    def freeze(self) -> None:
        """Leave today's connections open but silent; new ones work."""
        self._do("freeze")

"""The sandbox's server: a fake that running agents find unchanged after a restart on the same port."""

from __future__ import annotations

import secrets
import uuid

from ..testing import FakeChatServer


class SandboxServer(FakeChatServer):
    """Has the given topics, and the given agents as members of them all.

    To an agent, a restart looks like a database that was restored to its empty state, which it survives.
    A new token or a new topic id would end it, so both are derived from the port if that is fixed.
    """

    def __init__(self, port: int, slugs: list[str], agents: list[str], max_content: int | None = None) -> None:
        self._seed = str(port) if port else secrets.token_hex(16)
        self._slugs = slugs
        self._agents = agents
        super().__init__(port=port, max_content=max_content)

    def _start(self) -> None:
        # Set everything up before the server starts. An agent from the last run may be dialling already, and would end
        # if it found its topic or its token missing.
        topics = [self.add_topic(slug) for slug in self._slugs]
        for agent in self._agents:
            self.token(agent)
            for topic in topics:
                # With a cursor from the start, the agent also gets what was typed before it connected.
                self.rewind(agent, topic)
        super()._start()
        for agent in self._agents:
            self.client(agent).sync_topic_memberships(topics)

    def _new_token(self, agent: str) -> str:
        return f"sandbox-{self._derive('token', agent).hex}"

    def _new_topic_id(self, slug: str) -> str:
        return str(self._derive("topic", slug))

    def _derive(self, kind: str, name: str) -> uuid.UUID:
        return uuid.uuid5(uuid.NAMESPACE_OID, f"{self._seed}:{kind}:{name}")

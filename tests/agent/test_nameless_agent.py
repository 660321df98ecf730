"""The proto allows a profile with no agent id and no name. Such an agent cannot recognise a mention."""

import pytest

from laichat_client import Agent, ConfigError, HandlerError

from ..support.waiting import until


@pytest.fixture
def nameless(fake):
    fake.server._service.participant("bot").agent_id = ""
    return fake


def assert_starts_only_with_a_name(service, **profile):
    agent = Agent(service.client(), ["ops"])
    seen = []
    agent.on_message(mentioned=True)(seen.append)
    (mention,) = service.backlog(1, content="@Mira hello")
    with pytest.raises(ConfigError, match=r"update_profile\("), agent:
        pass
    assert (service.cursor(), service.calls("Subscribe")) == (0, 1)
    agent.client.update_profile(**profile)
    with agent:
        until(lambda: service.cursor() == mention)
    assert len(seen) == 1


@pytest.mark.parametrize("profile", [{"display_name": "Mira"}, {"aliases": {"en": "Mira"}}])
def test_an_agent_that_routes_by_name_starts_only_with_a_name(nameless, profile):
    nameless.client().update_profile(display_name=" ")
    assert_starts_only_with_a_name(nameless, **profile)


def test_the_peers_unused_token_starts_only_with_a_name(start_peer):
    assert_starts_only_with_a_name(start_peer("-nameless"), display_name="Mira")


def test_an_agent_with_a_command_needs_a_name_too(nameless):
    agent = Agent(nameless.client(), ["ops"])
    agent.on_command("deploy")(print)
    with pytest.raises(ConfigError, match=r"update_profile\("), agent:
        pass


def test_an_agent_that_does_not_route_by_name_needs_none(nameless):
    agent = Agent(nameless.client(), ["ops"])
    seen = []
    agent.on_message()(seen.append)
    with agent:
        nameless.say()
        until(lambda: seen)


@pytest.mark.parametrize("text", ["@Mira hello", "/deploy@Mira"])
def test_a_mention_stays_unacknowledged_if_the_name_was_erased_since_the_start(nameless, text):
    agent = Agent(nameless.client(), ["ops"], attempts=1)
    register = agent.on_command("deploy") if text.startswith("/") else agent.on_message(mentioned=True)
    register(print)
    agent.client.update_profile(display_name="Mira")
    with pytest.raises(HandlerError, match=r"update_profile\("), agent:
        agent.client.update_profile(display_name="")
        nameless.say(content=text)
        until(lambda: not agent.health().running)
    assert nameless.cursor() == 0

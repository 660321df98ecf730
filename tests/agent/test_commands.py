"""``on_command``, ``d.command`` and ``to_me``."""

import pytest

from laichat_client import Agent

from ..support.texts import person_says, stored
from ..support.waiting import take, until, warnings_in

FOR_ME = {
    "/deploy": "",
    "/deploy web-1": "web-1",
    "  /DEPLOY   web-1\r\n  now \n": "web-1\r\n  now",
    "/Deploy@bot x": "x",
    "/deploy@BOT": "",
    "/deploy@Ops Helper x": "x",
    "/deploy@мира x": "x",
    "@bot /deploy x": "x",
    "@Ops Helper, /deploy x": "x",
    "@bot:\n/deploy@bot x": "x",
    "/deploy: x": "x",
    "/deploy!": "",
    "/deploy @other": "@other",
}
FOR_OTHERS = ["/deploy@other x", "/deploy@bot2", "/deploy@bot-lead x", "@other /deploy", "@other /deploy@bot"]
NO_COMMANDS = ["deploy", "please /deploy", "@bot please /deploy", "/deploy/x", "/deploy.sh", "`/deploy`", "@bot/deploy"]


def handled_by(service, agent, texts):
    with agent:
        for text in texts:
            person_says(service, text)
        until(lambda: service.cursor() == stored(service)[-1].sequence)


def test_a_command_reaches_its_handler_in_every_form_that_is_meant_for_this_agent(service, client):
    client.update_profile(display_name="Ops Helper", aliases={"ru": "Мира"})
    arguments = {}
    commands = {}
    agent = Agent(client, ["ops"], order_by=lambda d: commands.update({d.message.content: d.command}))
    agent.on_command(" /Deploy ")(lambda d, argument: arguments.update({d.message.content: argument}))
    handled_by(service, agent, [*FOR_ME, *FOR_OTHERS, *NO_COMMANDS, "/deployed", "/Статус"])
    assert arguments == FOR_ME
    assert commands == {
        **dict.fromkeys([*FOR_ME, *FOR_OTHERS], "deploy"),
        **dict.fromkeys(NO_COMMANDS),
        "/deployed": "deployed",
        "/Статус": "статус",
    }


def test_a_command_without_an_address_costs_no_call_and_a_rename_counts_at_once(service, client):
    seen = []
    agent = Agent(client, ["ops"])
    agent.on_command("go")(lambda d, argument: seen.append(argument))
    with agent:
        before = service.calls("GetMyParticipant")
        person_says(service, "/go 1 @somebody")
        until(lambda: seen)
        assert service.calls("GetMyParticipant") == before
        service.client().update_profile(display_name="Mira")
        person_says(service, "/go@mira 2")
        until(lambda: seen[1:] == ["2"])


def test_a_command_takes_the_filters_keeps_its_argument_for_a_retry_and_may_be_async(service, client, caplog):
    seen = []
    agent = Agent(client, ["ops"])

    @agent.on_command("go", to_me=True, when=lambda d: "never" not in d.message.content)
    async def go(d, argument):
        seen.append(argument)
        if len(seen) == 1:
            raise KeyError

    agent.on_command("stop", to_me=True)(lambda d, argument: None)
    assert warnings_in(caplog) == []  # Another name is another filter.
    handled_by(service, agent, ["/go 1", "/go@bot 2", "/go@bot never"])
    assert seen == ["2", "2"]


def test_a_bad_command_is_refused_when_it_is_registered(fake):
    agent = Agent(fake.client(), ["ops"])
    with pytest.raises(TypeError, match=r'on_command\("deploy"\)'):
        agent.on_command(lambda d, argument: None)
    with pytest.raises(TypeError, match="must be a string, not list"):
        agent.on_command(["a", "b"])
    for name in ("", "/", "two words", "a@b"):
        with pytest.raises(ValueError, match="one word"):
            agent.on_command(name)
    with pytest.raises(TypeError, match=r"must take \(delivery, argument\)"):
        agent.on_command("go")(lambda d: None)


def test_the_plain_loop_reads_a_command_without_a_call(fake):
    with fake.client().subscribe("ops") as sub:
        for text in ("@anyone /Go x", "@" * 100_000, " " * 1_000_000 + "x"):
            person_says(fake, text)
        assert [d.command for d in take(sub, 3)] == ["go", None, None]
    assert fake.calls("GetMyParticipant") == 0


def test_to_me_is_a_mention_or_a_reply_and_the_two_filters_together_are_both(service, client):
    seen = {}
    agent = Agent(client, ["ops"])
    agent.on_message(mentioned=True, reply_to_me=True)(lambda d: seen.update({d.message.content: "both"}))
    agent.on_message(to_me=True)(lambda d: seen.update({d.message.content: "either"}))
    mine = client.post_message("ops", "Ask me.").message
    with agent:
        person_says(service, "@bot and a reply", reply_to=mine)
        person_says(service, "a reply", reply_to=mine)
        person_says(service, "a reply to a person", reply_to=person_says(service, "@bot"))
        until(lambda: service.cursor() == stored(service)[-1].sequence)
    assert seen == {"@bot and a reply": "both", "a reply": "either", "@bot": "either"}

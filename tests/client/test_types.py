"""What editors, type checkers and frameworks see of the public API."""

import inspect
import typing

import pytest

import laichat_client
from laichat_client import Agent, Client
from laichat_client.testing import AsyncWaits, FakeChatServer

from ..support.waiting import ROOT, Child, clean_environment

CLASSES = [AsyncWaits, FakeChatServer, *filter(inspect.isclass, map(vars(laichat_client).get, laichat_client.__all__))]
# Users are given these, and never make one.
HANDED_OUT = {"AsyncCalls", "AsyncWaits", "Delivery", "Subscription", "SubscriptionGroup"}


def public_functions():
    for owner in CLASSES:
        for name, member in inspect.getmembers(owner):
            function = member.fget if isinstance(member, property) else member
            is_public = not name.startswith("_") or (name == "__init__" and owner.__name__ not in HANDED_OUT)
            if (
                is_public
                and inspect.isroutine(function)
                and "laichat_client" in str(getattr(function, "__module__", ""))
            ):
                yield f"{owner.__name__}.{name}", function


def classes_in(hint):
    if isinstance(hint, type):
        yield hint
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def test_every_public_signature_resolves_to_exported_types_and_hides_no_keyword():
    functions = dict(public_functions())
    assert len(functions) > 100
    for name, function in functions.items():
        used = classes_in(list(typing.get_type_hints(function).values()))
        assert {one for one in used if one.__module__.startswith("laichat_client")} <= set(CLASSES), name
        kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
        assert inspect.Parameter.VAR_KEYWORD not in kinds, name


def test_classes_show_under_their_public_module():
    assert [one for one in CLASSES if "._" in one.__module__] == []


@pytest.mark.parametrize(
    ("function", "model", "left_out"),
    [
        (Client.from_env, Client, set()),
        (Client.subscribe_many, Client.subscribe, {"topic"}),
        (Agent, Client.subscribe, {"self", "topic", "timeout"}),
    ],
)
def test_keywords_that_are_spelt_out_twice_agree(function, model, left_out):
    assert inspect.signature(model).parameters.keys() - inspect.signature(function).parameters.keys() == left_out


def test_mypy_refuses_a_misspelt_keyword(tmp_path):
    pytest.importorskip("mypy", reason="only the development environment has it")
    script = tmp_path / "misspelt.py"
    script.write_text(
        "from laichat_client import Agent, Client\n"
        "client = Client.from_env(timeuot=1)\n"
        "client.subscribe_many(['ops'], max_queue=1)\n"
        "Agent(client, ['ops'], probe=1)\n"
    )
    with Child("-m", "mypy", "--strict", script, env=clean_environment(), cwd=ROOT) as child:
        _, output, _ = child.finish(110)
    assert output.count("Unexpected keyword argument") == 3, output

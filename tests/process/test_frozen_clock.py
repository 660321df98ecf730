"""The SDK's deadlines in a user's test that stops the clock."""

import pytest

from ..support.waiting import Child


@pytest.mark.parametrize("first", ["import laichat_client", ""], ids=["imported before", "imported meanwhile"])
def test_a_timeout_comes_while_freezegun_holds_the_clock(fake, first):
    source = f"""
        import freezegun
        {first}
        with freezegun.freeze_time("2020-01-01", ignore=["grpc"]):
            from laichat_client import Client
            with Client.from_env() as client, client.subscribe("ops") as sub:
                print(sub.get(timeout=0.1))
    """
    with Child.running(source, env=fake.environment()) as child:
        assert child.succeed(40) == "None\n"

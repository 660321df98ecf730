import configparser
import sys

import pytest
from packaging.requirements import Requirement

import laichat_client
import laichat_client.testing

from ..support.waiting import ROOT, Child, clean_environment

EXPORTS = """
    ALL_TOPICS Agent AgentHealth AllTopics AsyncCalls AuthorType Backoff ChatError Client ClosedError ConfigError
    DeadlineExceededError Delegation Delivery FailedPreconditionError FilePath FileToken HandlerError
    IdempotencyConflictError InvalidArgumentError MembershipChange Message MessageLike MessageSource
    MessageTooLargeError NotFoundError Participant ParticipantLike PermissionDeniedError Position PostResult
    ReplyDepthError ResourceExhaustedError RpcError StaticToken Subscription SubscriptionGroup SubscriptionReplacedError
    SubscriptionStats TokenError TokenProvider Topic TopicLike UnauthenticatedError UnavailableError UnimplementedError
    whole_texts
"""
PACKAGE = ROOT / "laichat_client"


def test_the_exported_names_are_these():
    assert laichat_client.__all__ == EXPORTS.split()
    assert set(laichat_client.__all__) <= set(dir(laichat_client))
    assert laichat_client.testing.__all__ == ["AsyncWaits", "FakeChatServer"]


def test_the_core_imports_neither_the_command_line_nor_the_fake():
    source = "import sys, laichat_client; print(*sys.modules)"
    with Child.running(source, env=clean_environment()) as child:
        assert not {"laichat_client._cli", "laichat_client.testing"} & set(child.succeed().split())


def test_only_models_errors_and_testing_have_public_names():
    assert {path.stem for path in PACKAGE.iterdir() if path.name[0] != "_"} == {"errors", "models", "py", "testing"}


def test_versions_that_are_known_to_misbehave_cannot_be_installed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    allowed = {one.name: one.specifier for one in map(Requirement, setup["options"]["install_requires"].split())}
    assert "1.61.3" not in allowed["grpcio"] and "8.4.0" not in allowed["tenacity"]


def test_a_conftest_may_name_the_pytest_plugin_that_is_loaded_already(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["pytest_laichat"]')
    (tmp_path / "test_bot.py").write_text("def test_topic(chat_client): assert chat_client.get_topic('general')")
    with Child("-m", "pytest", "-q", env=clean_environment(), cwd=tmp_path) as child:
        assert "1 passed" in child.succeed()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="older versions evaluate annotations at the definition")
def test_annotations_may_name_what_only_a_type_checker_imports(fake):
    def handle(d: Delivery) -> chat.Result: ...  # noqa: F821

    def on_error(d: Delivery, error: list[Problem]) -> None: ...  # noqa: F821

    agent = laichat_client.Agent(fake.client(), ["ops"], order_by=handle)
    assert agent.on_message(when=handle)(handle) is agent.around(handle) is handle
    assert agent.on_error(on_error) is on_error
    pytest.raises(TypeError, agent.on_message(), on_error).match("must take")

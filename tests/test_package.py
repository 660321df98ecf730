import ast
import re

import laichat_client
import laichat_client.testing

from .support.waiting import ROOT, Child, clean_environment

EXPORTS = """
    Agent AuthorType Backoff ChatError Client ClosedError ConfigError DeadlineExceededError Delegation Delivery
    FailedPreconditionError FileToken HandlerError IdempotencyConflictError InvalidArgumentError MembershipChange
    Message MessageSource MessageTooLargeError NotFoundError Participant PermissionDeniedError PostResult
    ReplyDepthError ResourceExhaustedError RpcError StaticToken Subscription SubscriptionReplacedError
    SubscriptionStats TokenError TokenProvider Topic UnauthenticatedError UnavailableError UnimplementedError
"""
PACKAGE = ROOT / "laichat_client"


def test_the_exported_names_are_these():
    assert laichat_client.__all__ == EXPORTS.split()
    assert all(hasattr(laichat_client, name) for name in laichat_client.__all__)
    assert laichat_client.testing.__all__ == ["FakeChatServer"]


def test_imports_point_down_the_table_in_the_manual():
    table = (ROOT / "docs/contributing.rst").read_text().partition("Threads and locks")[0]
    rows = [re.findall(r"``(\w+)``", row) for row in re.findall(r"\* - (.*)", table)]
    level = {module: number for number, row in enumerate([["__init__", "__main__"], *rows]) for module in row}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    assert level[name.split(".")[0]] >= level[parts[0]], f"{path} imports {name}"


def test_the_core_imports_neither_the_command_line_nor_the_fake():
    source = "import sys, laichat_client; print(*sys.modules)"
    with Child.running(source, env=clean_environment()) as child:
        assert not {"laichat_client.cli", "laichat_client.testing"} & set(child.succeed().split())

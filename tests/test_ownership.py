"""Only its own module writes an object's fields. Other modules call its methods.

The scan goes by names. It finds a write to ``thing.field`` if another module has such a field and this one has none.
"""

import ast
import re
import textwrap

import pytest

from .support.waiting import ROOT

PACKAGE = ROOT / "laichat_client"
MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert"),
    *("pop", "popitem", "popleft", "remove", "rotate", "setdefault", "sort", "update"),
}

ALLOWED = re.compile(
    r"""
    request\..* | page\.messages | message\.sequence  # Protobuf messages.
    | innermost\._channel | stream\.wake              # An instrumentation's channel, and a threading.Event.
    | error\.idempotency_key | failure\.message       # An error's public data, which its raiser fills in.
    """,
    re.VERBOSE,
)


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def declared(body):
    """Yield the names that the statements of a class or a module assign to."""
    for statement in body:
        if isinstance(statement, ast.AnnAssign):
            yield ast.unparse(statement.target)
        elif isinstance(statement, ast.Assign):
            yield from map(ast.unparse, statement.targets)


def fields_of(tree):
    fields = set(declared(tree.body))
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            fields.update(declared(node.body))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            fields.add(node.attr)
    return fields


def written_by(node, own_methods):
    """Return the expression that a node assigns to, deletes or changes in place, if any."""
    if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return node
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
        receiver = node.func.value
        if (getattr(receiver, "attr", ""), node.func.attr) not in own_methods:
            return receiver
    return None


def foreign_writes(sources):
    trees = {name: ast.parse(source) for name, source in sources.items()}
    fields = {name: fields_of(tree) for name, tree in trees.items()}
    all_fields = set().union(*fields.values())
    # In engine.inbox.add(), `add` is a method of the package's class Inbox, and not of a set.
    own_methods = {
        (node.name.lower(), method.name)
        for tree in trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        for method in node.body
        if isinstance(method, ast.FunctionDef)
    }
    found = []
    for name, tree in trees.items():
        for node in ast.walk(tree):
            target = written_by(node, own_methods)
            if not isinstance(target, ast.Attribute) or is_self(target.value):
                continue
            if target.attr in all_fields - fields[name] and not ALLOWED.fullmatch(ast.unparse(target)):
                found.append(f"{name}:{target.lineno}: {ast.unparse(target)}")
    return found


def test_no_module_writes_another_s_fields():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_proto"]
    assert len(paths) > 50
    assert foreign_writes({str(path.relative_to(PACKAGE)): path.read_text("utf-8") for path in paths}) == []


@pytest.mark.parametrize(
    "write",
    [
        "feed.frames = []",
        "self.feed.size += 1",
        "first, feed.size = 1, 2",
        "feed.frames[0] = b''",
        "del feed.frames[0]",
        "feed.frames.append(b'')",
    ],
)
def test_the_scan_finds_each_kind_of_write(write):
    owner = textwrap.dedent("""
        class Feed:
            size: int

            def __init__(self):
                self.frames = []
    """)
    assert len(foreign_writes({"owner": owner, "stranger": write})) == 1
    assert foreign_writes({"owner": owner + write, "stranger": "print(feed.frames, feed.size)"}) == []

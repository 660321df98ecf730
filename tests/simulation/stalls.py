"""Pauses threads between the SDK's lines. Most races lie there, and not at a lock.

The SDK's modules are rewritten as they are imported, so that each statement of a function first asks whether
it is **slow**. A seed picks a few statements to be slow. That gives a line which runs once the same chance as
one which runs for every message. Statements are picked by their text, so a seed keeps most of its slow ones
when the code changes.

Some races need one thread to stop at one line while another does a whole job, which slow statements seldom bring
about. For those, a scenario sets a **trap**: the thread that reaches it makes one long stall.
"""

import ast
import importlib.machinery
import random
import sys
import zlib

from .scheduler import place, sim

BUDGET = 1.0
"""The most seconds that all stalls of a seed last together. The SDK may give up on a thread that takes longer."""
_MOST_STALLS = 300
_SPIN_WINDOW = 0.1
_SPIN_ROUNDS = 4000  # Rounds of `while` loops in one window. The fastest honest polling makes a third of that.


class Stalls:
    def __init__(self):
        self.hashes = []
        self.slow = []

    def begin(self, seed):
        self._dice = random.Random(f"stalls {seed}")
        share = self._dice.choice([0, 0.003, 0.01, 0.01, 0.03, 0.1])
        factor = self._dice.getrandbits(32) | 1
        limit = int(share * 2**32)
        self.slow[:] = [number * factor & 0xFFFFFFFF < limit for number in self.hashes]
        self._chance = self._dice.choice([0.2, 0.5, 1])
        self.seconds = 0.0
        self.count = 0
        self._of_readers = []
        self._window_ends_at = 0.0
        self._rounds = 0
        self.has_trap = False

    def set_trap(self, events, statements):
        """Let so many visible events pass. Trap the thread that causes the next one, so many statements later."""
        self.has_trap = True
        self._trap_event = sim.events + events + 1
        self._statements_to_trap = statements
        self._prey = None
        self._usually_slow = self.slow.copy()
        self.slow[:] = [True] * len(self.slow)

    def remove_trap(self):
        if self.has_trap:
            self.has_trap = False
            self._prey = None
            self.slow[:] = self._usually_slow

    def _approach_trap(self):
        if self._prey is None and sim.events >= self._trap_event:
            self._prey = sim.current
        if self._prey is not sim.current:
            return
        self._statements_to_trap -= 1
        if self._statements_to_trap < 0:
            self.remove_trap()
            sim.trace(f"is trapped at {place(sim.current)}")
            self._stall_for(self._dice.choice([0.03, 0.15]))

    def stall(self, statement):
        dice = self._dice
        if not sim.is_running or sim.runs_alone:
            return
        if self.has_trap:
            self._approach_trap()
            return
        if self.count >= _MOST_STALLS or dice.random() > self._chance:
            return
        if dice.random() < 0.2:  # Otherwise a busy line would use up all the stalls.
            self.slow[statement] = False
        self._stall_for(dice.choice([0.00001, 0.002, 0.02, 0.2]) * dice.random())

    def _stall_for(self, seconds):
        seconds = min(seconds, (BUDGET - self.seconds) / 4)
        self.seconds += seconds
        self.count += 1
        if sim.current.name.startswith("laichat-reader"):
            self._of_readers.append((sim.now, sim.now + seconds))
        sim.stall(seconds)

    def of_readers_since(self, moment):
        """Return for how many seconds the readers have been stalled since then."""
        return sum(max(min(end, sim.now) - max(start, moment), 0) for start, end in self._of_readers)

    def count_round(self):
        if not sim.is_running:
            if sim.current:
                sim.sleep(0)  # The seed is over, so this raises, and ends a loop that would never wait.
            return
        if sim.now > self._window_ends_at:
            self._window_ends_at = sim.now + _SPIN_WINDOW
            self._rounds = 0
        self._rounds += 1
        if self._rounds > _SPIN_ROUNDS:
            sim.fail(f"{sim.current.name} spins at {place(sim.current)}")


stalls = Stalls()


def _rewrite(node, lines, function=None):
    """Put a check before each statement inside a function, and a counter into each ``while`` loop."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        function = node.name
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        rewritten = []
        for child in getattr(node, field, ()):
            _rewrite(child, lines, function)
            is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
            if function and isinstance(child, ast.stmt) and not is_docstring:
                number = len(stalls.hashes)
                stalls.hashes.append(zlib.crc32(function.encode() + lines[child.lineno - 1].strip()))
                stalls.slow.append(False)
                rewritten.append(_statement(f"if __slow__[{number}]: __stall__({number})", child))
            rewritten.append(child)
        if rewritten:
            setattr(node, field, rewritten)
    if isinstance(node, ast.While):
        node.body.insert(0, _statement("__count_round__()", node))


def _statement(source, beside):
    (statement,) = ast.parse(source).body
    for node in ast.walk(statement):
        ast.copy_location(node, beside)
    return statement


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        _rewrite(tree, source.splitlines())
        vars(module).update(__slow__=stalls.slow, __stall__=stalls.stall, __count_round__=stalls.count_round)
        exec(compile(tree, self.path, "exec"), vars(module))


class _Finder:
    def __init__(self, is_rewritten):
        self._is_rewritten = is_rewritten

    def find_spec(self, name, path, target=None):
        if not self._is_rewritten(name):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader = _Loader(name, spec.origin)
        return spec


def rewrite_on_import(is_rewritten):
    sys.meta_path.insert(0, _Finder(is_rewritten))

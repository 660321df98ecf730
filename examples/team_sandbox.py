"""Talk to the team of ``team.py`` in ``laichat sandbox``. It needs no server, token or model.

The three agents run in this process. With TEAM_MODEL set, they use that model.
"""

import io
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import IO

from team import SPECIALISTS, build_coordinator, build_specialist

from laichat_client import Client

NAMES = ["coordinator", *SPECIALISTS]
TOPIC = "general"


def read_clients(output: Iterable[str]) -> dict[str, Client]:
    """Make a client from each agent's settings. The sandbox prints them in the order of its flags."""
    address = ""
    tokens = []
    for line in output:
        # The lines are for the platform's shell, so only the names and the values are the same everywhere.
        if found := re.search(r"LAICHAT_ADDRESS\W+([\w:/.]+)", line):
            address = found[1]
        elif found := re.search(r"LAICHAT_TOKEN\W+([\w-]+)", line):
            tokens.append(found[1])
        if len(tokens) == len(NAMES):
            return {name: Client(address, token) for name, token in zip(NAMES, tokens, strict=True)}
    sys.exit("The sandbox did not start.")


def show(output: Iterable[str]) -> None:
    for line in output:
        print(line, end="", flush=True)


def pass_on_typing(sandbox: IO[str]) -> None:
    # Not through sys.stdin: Python aborts if another thread is still reading that at exit.
    with open(sys.stdin.fileno(), encoding="utf-8", errors="replace", closefd=False) as keyboard:
        for line in keyboard:
            print(line, end="", file=sandbox, flush=True)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Whatever the locale says, people type more than ASCII.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    command = [sys.executable, "-m", "laichat_client", "sandbox", f"--topic={TOPIC}"]
    command += [f"--agent={name}" for name in NAMES]
    # In a session of its own, the sandbox misses Ctrl-C, so the agents can stop before their server does.
    # It ends when its input closes, even if this process is killed.
    sandbox = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # The same, for Windows.
    )
    assert sandbox.stdin and sandbox.stdout
    screen = threading.Thread(target=show, args=[sandbox.stdout], daemon=True)
    typing = threading.Thread(target=pass_on_typing, args=[sandbox.stdin], daemon=True)

    with sandbox, ExitStack() as stack:  # The stack is undone from the last line up.
        clients = read_clients(sandbox.stdout)
        print("# The team is coordinator, dba and netops. Try: @coordinator why is the site slow?", flush=True)
        screen.start()
        stack.callback(screen.join)
        stack.callback(sandbox.stdin.close)
        for client in clients.values():
            stack.enter_context(client)
        for name in SPECIALISTS:
            stack.enter_context(build_specialist(clients[name], TOPIC, name))
        coordinator = stack.enter_context(build_coordinator(clients["coordinator"], TOPIC))
        typing.start()
        while typing.is_alive():  # Any thread may get Ctrl-C, and Python raises it only when this one wakes.
            time.sleep(0.1)
        while not sys.stdin.isatty():  # Piped input ends before the answers come.
            time.sleep(0.5)
            if not coordinator.health().lag:
                break


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()

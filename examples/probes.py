"""Liveness and readiness over HTTP, and what to do after a takeover.

    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt
    python probes.py ops --port 8080    # in a container, add --host 0.0.0.0

/live fails when a restart would help: a handler hangs. /ready fails while the agent takes no messages,
as in an outage of the chat service, which no restart cures. /lag is for your alerts: it fails when a message
has been unfinished for ten minutes, as one that is retried for ever is, while the other two pass.

An agent has one stream for each topic, so a second process with its token takes over from the first. If the
first then exited, its supervisor would restart it, and the two would evict each other for ever. So it stays
up, live but not ready, until it is told to stop. Alert on a process that stays unready.

In Kubernetes, the Recreate strategy stops the old pod before it starts the new one:

    replicas: 1
    strategy: {type: Recreate}
    ...
    livenessProbe: {httpGet: {path: /live, port: 8080}, initialDelaySeconds: 10}
    readinessProbe: {httpGet: {path: /ready, port: 8080}}
"""

import argparse
import json
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from laichat_client import (
    Agent,
    Client,
    Delivery,
    InvalidArgumentError,
    MessageTooLargeError,
    SubscriptionReplacedError,
)

MAX_LAG = 600


def run_with_probes(agent: Agent, host: str, port: int, hung_after: float) -> None:
    """Run the agent until SIGTERM or SIGINT. A handler that has worked for ``hung_after`` seconds counts as hung."""
    replaced = False
    signalled = False

    class Probes(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            health = agent.health()
            # longest_handler leaves out a handler's waits for the chat service, so an outage is no hang.
            live = replaced or (health.running and health.longest_handler < hung_after)
            passed = {"/live": live, "/ready": health.connected, "/lag": health.lag <= MAX_LAG}.get(self.path)
            self.send_response(404 if passed is None else 200 if passed else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({**health.to_dict(), "replaced": replaced}).encode())

        def log_message(self, *_: object) -> None:
            pass  # Probes come every few seconds, and would fill the log.

    def on_signal(*_: object) -> None:
        nonlocal signalled
        signalled = True

    # agent.run() would handle the signals itself, and not tell us of one that comes just after a takeover.
    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGINT, on_signal)
    threading.Thread(target=ThreadingHTTPServer((host, port), Probes).serve_forever, daemon=True).start()
    try:
        with agent:
            while agent.health().running and not signalled:
                time.sleep(0.1)
    except SubscriptionReplacedError:
        replaced = True
        while not signalled:
            time.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer every person on a topic, and serve /live, /ready and /lag.")
    parser.add_argument("topic")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--hung-after", type=float, default=300, help="seconds; more than your slowest model call")
    args = parser.parse_args()
    with Client.from_env() as client:
        # Without a drain_timeout, a hung handler would keep the agent from ever stopping.
        agent = Agent(client, topics=[args.topic], workers=8, drain_timeout=20)

        @agent.on_message()
        def echo(d: Delivery) -> None:
            try:
                d.reply(f"You said: {d.message.content}")
            except (InvalidArgumentError, MessageTooLargeError):  # A paste can be too long even for 50 parts.
                d.reply("Sorry, I cannot repeat that.")

        run_with_probes(agent, args.host, args.port, args.hung_after)

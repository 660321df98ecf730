"""Answer every person on a topic, until SIGTERM or Ctrl-C.

    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt
    python examples/plain_loop.py ops

The subscription reconnects by itself. A reply that fails for the client's whole timeout ends the
script, so run it under a supervisor: the next run resumes at that message, and answers nothing twice.
"""

import argparse
import logging
import signal

from laichat_client import AuthorType, Client, InvalidArgumentError, MessageTooLargeError


def main(topic: str) -> None:
    with Client.from_env() as client, client.subscribe(topic) as sub:
        # The message in hand is finished, and leaving `with` stores the last marks.
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, lambda *_: sub.stop())
        logging.info("listening to %s", topic)
        for d in sub:
            if d.message.author_type is AuthorType.HUMAN:  # The script's own replies are delivered too.
                try:
                    d.reply(f"You said: {d.message.content}")
                except (ValueError, InvalidArgumentError, MessageTooLargeError):  # The text was refused.
                    d.reply("Sorry, I cannot repeat that.")
            sub.mark_processed(d)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer every person on a topic.")
    parser.add_argument("topic")
    logging.basicConfig(level=logging.INFO)  # Reconnects are logged at this level.
    main(parser.parse_args().topic)

"""Answer every person on a topic, until SIGTERM or Ctrl-C.

    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt
    python examples/plain_loop.py ops

The subscription reconnects by itself, and a reply is repeated until an outage ends. A signal ends that wait
within the client's timeout: the next run resumes at that message, and answers nothing twice.
"""

import argparse
import logging
import signal

import laichat_client as chat

OUTAGES = (chat.UnavailableError, chat.DeadlineExceededError, chat.ResourceExhaustedError)


def answer(d: chat.Delivery) -> None:
    if d.message.author_type is chat.AuthorType.HUMAN:  # Agents' replies, parts and notes come too.
        try:
            d.reply(f"You said: {d.message.content}")
        except (chat.InvalidArgumentError, chat.MessageTooLargeError):  # A paste can be too long even for 50 parts.
            d.reply("Sorry, I cannot repeat that.")


def main(topic: str) -> None:
    stopped = False

    def stop(*_: object) -> None:  # The message in hand is finished, and leaving `with` stores the last marks.
        nonlocal stopped
        stopped = True
        sub.stop()

    with chat.Client.from_env() as client, client.subscribe(topic) as sub:
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, stop)
        logging.info("listening to %s", topic)
        for d in sub:
            while True:
                try:
                    answer(d)
                    break
                except OUTAGES as error:
                    logging.warning("message %s is not answered yet: %s", d.message.id, error)
                    if stopped:
                        return
            sub.mark_processed(d)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer every person on a topic.")
    parser.add_argument("topic")
    logging.basicConfig(level=logging.INFO)  # Reconnects are logged at this level.
    main(parser.parse_args().topic)

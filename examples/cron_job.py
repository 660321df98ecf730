"""Answer what people have written since the last run: ``python cron_job.py TOPIC``.

The first run only registers the consumer at the head. An outage ends with an error,
never as "0 answered". Give it a token of its own: with an agent's, it would evict
that agent and move its cursor.
"""

import sys

from laichat_client import AuthorType, Client


def answer_waiting(topic: str) -> int:
    answered = 0
    with Client.from_env() as client, client.subscribe(topic) as sub:
        for d in sub.drain():
            if d.message.author_type is AuthorType.HUMAN:
                answered += not d.reply("Noted for today's report.").duplicated
            sub.mark_processed(d)
        sub.flush()  # Closing would only log a failure, and cron should see one.
    return answered


if __name__ == "__main__":
    print(f"{answer_waiting(sys.argv[1])} answered")

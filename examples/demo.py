"""Answer every message exactly once, although the connection drops midway.

``answer_questions`` is the part to copy. The rest plays the service and the person.
"""

import math
import threading

from laichat_client import AuthorType, Subscription
from laichat_client.testing import FakeChatServer

QUESTIONS = ["Is the build green?", "Who is on call?", "Is the disk full?", "May I deploy?"]


def answer_questions(sub: Subscription) -> None:
    for d in sub:
        if d.message.author_type is AuthorType.HUMAN:  # The script's own replies are delivered too.
            result = d.reply("I will find out.", timeout=math.inf)  # Wait out an outage.
            arrival = "replayed" if d.replay else "live"
            outcome = "answered before, nothing posted" if result.duplicated else "answered"
            print(f"  #{d.message.sequence} {d.message.content!a} ({arrival}): {outcome}")
        sub.mark_processed(d)


def main() -> None:
    with FakeChatServer() as server:
        server.add_topic("ops")
        with server.client("helper").subscribe("ops") as sub:
            script = threading.Thread(target=answer_questions, args=[sub])
            script.start()

            def ask(question: str) -> None:
                server.wait_until_processed("helper", server.say("ops", question))
                server.wait_until_processed("helper", server.messages("ops")[-1])
                print(f"  cursor: {server.cursor('helper', 'ops')}")

            print("Alice asks, the script answers:")
            ask(QUESTIONS[0])
            ask(QUESTIONS[1])

            print("The next answer is posted, but its ACK is lost:")
            acks = server.calls("Acknowledge")
            server.delay("Acknowledge", 60)
            unlucky = server.say("ops", QUESTIONS[2])
            while server.calls("Acknowledge") == acks:
                script.join(0.01)
            print(f"  cursor: {server.cursor('helper', 'ops')}")

            print("The connection drops, and the server replays from the cursor:")
            server.clear_faults()
            server.drop_streams()
            server.wait_until_processed("helper", unlucky)
            ask(QUESTIONS[3])
        script.join()

        messages = server.messages("ops")
        questions = [m.id for m in messages if m.author_type is AuthorType.HUMAN]
        answered = [m.reply_to_message_id for m in messages if m.author_type is AuthorType.AGENT]
        lost = len(set(questions) - set(answered))
        doubled = len(answered) - len(set(answered))
        print(f"{len(questions)} questions, {len(answered)} answers: {lost} lost, {doubled} answered twice.")
        raise SystemExit(bool(lost or doubled))


if __name__ == "__main__":
    main()

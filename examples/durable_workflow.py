"""Write a report in three model calls, and pay for each finished one once, however often the process is killed.

    pip install dbos openai
    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt OPENAI_API_KEY=KEY MODEL=NAME
    python durable_workflow.py ops

The handler only starts a DBOS workflow, which stores each step's result in reports.sqlite. The message is
acknowledged then, so that file holds the unfinished reports: keep it on a disk that outlives the process.
A kill inside a step repeats that step.
"""

import argparse
import logging
import os

import openai
from dbos import DBOS, SetWorkflowID
from tenacity import before_sleep_log, retry, retry_if_not_exception_type, wait_exponential

from laichat_client import (
    Agent,
    Client,
    Delivery,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    ReplyDepthError,
)

STEPS = ("Outline a report on this.", "Write the report from this outline.", "Correct this report, and shorten it.")
MAX_PROMPT = 20_000  # A model may refuse a long prompt with a 429, which would be retried for ever.

log = logging.getLogger("reports")
client = Client.from_env()
llm = openai.OpenAI()

# An error would end the workflow for good, and its question is acknowledged already. So a step waits out
# outages and expired keys. It gives up only if the question is gone, or too deep to be answered.
persistently = retry(
    retry=retry_if_not_exception_type((NotFoundError, ReplyDepthError)),
    wait=wait_exponential(max=60),
    before_sleep=before_sleep_log(log, logging.WARNING),
)


def complete(instructions: str, prompt: str) -> str:
    result = llm.chat.completions.create(
        model=os.environ["MODEL"],
        messages=[{"role": "system", "content": instructions}, {"role": "user", "content": prompt[:MAX_PROMPT]}],
    )
    text = "".join(choice.message.content or "" for choice in result.choices)
    return text.encode(errors="replace").decode().strip()  # A lone surrogate could not be sent in the next step.


@DBOS.step()
@persistently
def think(instructions: str, prompt: str) -> str:
    """Return the model's answer, or "" if it has none to this prompt."""
    try:
        if text := complete(instructions, prompt):
            return text
    except openai.APIStatusError as error:
        if error.status_code in (401, 429) or error.status_code >= 500:  # A bad key, or an outage.
            raise
    if not complete(instructions, "Hi"):  # If this fails too, the prompt is not at fault, and the step waits.
        raise RuntimeError("the model answers nothing")
    return ""


@DBOS.step()
@persistently
def post(question_id: str, text: str) -> None:
    try:
        client.reply(question_id, text)
    except (ValueError, InvalidArgumentError, MessageTooLargeError):  # It is blank, or too long even for 50 parts.
        client.reply(question_id, "Sorry, I could not write that report.")


@DBOS.workflow(max_recovery_attempts=None)  # By default, DBOS drops a workflow that too many restarts have met.
def write_report(question_id: str, question: str) -> None:
    text = question
    for instructions in STEPS:
        text = think(instructions, text)
        if not text:  # The model may have refused its own draft, so the question gets a try alone.
            text = think("Write a short report on this.", question)
            break
    post(question_id, text)


def start_report(d: Delivery) -> None:
    with SetWorkflowID(d.message.id):  # A replay finds this workflow, and starts no second one.
        DBOS.start_workflow(write_report, d.message.id, d.message.content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a report for each mention.")
    parser.add_argument("topic")
    parser.add_argument("--grace", type=int, default=20, help="seconds that a stop waits for the reports at work")
    args = parser.parse_args()
    agent = Agent(client, topics=[args.topic])
    agent.on_message(mentioned=True)(start_report)
    # DBOS resumes only workflows of the same version, which by default changes with their code.
    DBOS(config={"name": "reports", "application_version": "1", "max_executor_threads": 8})
    DBOS.launch()
    status = 0
    try:
        agent.run()
    except Exception:
        log.exception("the agent has stopped")
        status = 1
    DBOS.destroy(workflow_completion_timeout_sec=args.grace)
    os._exit(status)  # A normal exit would wait for a step that is waiting out an outage. The next start resumes it.

"""The seeds that ``make test`` runs besides each scenario's first ones.

Each failed with the bug that its comment names, whether the SDK once had that bug or it was planted. A change to the
SDK's threads or to a scenario can give a seed another schedule. ``make simulate`` does not depend on any one seed.
"""

ONCE_FAILED = [
    # A thread in drain() took the wake-up of another consumer.
    "all_topics:386",
    # A restore removed a last part, and two writers each finished a text.
    *("rival_writers:57", "rival_writers:455"),
    # A writer went on although another text had taken the place of a part.
    *("rival_writers:23", "rival_writers:43"),
    # A job was removed before its message was marked.
    "agent_replays:23",
    # A task whose stream had ended borrowed a slot, and spun.
    *("agents_ask:191", "agents_ask:342"),
    # An ask forgot a wake-up that came during its poll.
    *("agents_ask:33", "agents_ask:56"),
    # An agent counted as running only once its dispatcher had begun, which by then could have finished.
    *("agent_races:369", "agent_races:441"),
    # A frame came while its topic was being taken off the inbox's list.
    "agent:706",
    # A batch kept the deliveries of a stream that had ended.
    *("batches:77", "batches:88"),
    # A flush did not poll, and so missed a frame.
    *("lost_marks:31", "lost_marks:35"),
    # Two callers each made the shared connection.
    "races:21",
    # A call made the shared connection while the client was closing.
    "races:23",
    # A client listed its subscriptions before it refused new ones.
    *("agent_races:231", "races:671"),
    # A fork closed its gate late.
    "forks:38",
    # A subscription began just as a fork ended, and was never resumed.
    "races:834",
]

"""An application that reads a subscription, in each of the ways that there are, on one thread or several."""

from laichat_client import ALL_TOPICS, ChatError, ClosedError, ConfigError, RpcError

from .scheduler import STALL, require, sim
from .stalls import stalls
from .world import Application, since, spawn


class Subscriber(Application):
    def __init__(self, world, ways, *, all_topics=False, position_chance=0.3):
        super().__init__(world, "app")
        self.ways = [self.dice.choice(ways) for _ in range(self.dice.choice([1, 1, 2, 3]))]
        self.all_topics = all_topics
        self.keeps_position = self.dice.random() < position_chance
        self.options["remember_marks"] = self.keeps_position or self.dice.random() < 0.4
        if self.keeps_position:
            self.options["after"] = self.position
        self.longest_work = self.dice.choice([0, 0, 0.003, 0.1])
        # The SDK's waits on the main thread wake now and then for signals, which would hide a lost wake-up.
        self.reads_on_main_thread = self.dice.random() < 0.3
        self.reading = None

    def position(self, topic):
        """Return the end of the unbroken run of handled messages, as an application would store it."""
        position = 0
        for message in self.world.service.logs[topic.id]:
            if message.id not in self.handled:
                break
            position = message.sequence
        # A position is only a number, so nothing could show that a restore has given it to another message.
        self.world.oldest_backup = max(self.world.oldest_backup, position)
        return position

    def owes(self, message):
        # Only the run that saw a topic appear reads what came before the first subscription to it.
        start = self.world.service.starting_points.get((self.name, message.topic_id), 0)
        saw_it_appear = self.reading and message.topic_id not in self.reading.topics_at_start
        if message.sequence <= start and not self.keeps_position and not saw_it_appear:
            return False
        return super().owes(message)

    def live(self, run):
        self.reading = None
        topics = [topic.slug for topic in self.world.service.topics.values()]
        try:
            if self.all_topics or len(topics) > 1:
                sub = run.client.subscribe_many(ALL_TOPICS if self.all_topics else topics, **self.options)
            else:
                sub = run.client.subscribe(*topics, **self.options)
        except ChatError as error:
            require(self.explains_failed_start(run, error), f"subscribing raised {error!r}")
            return
        reading = Reading(self, run, sub)
        self.reading = reading
        if run.was_stopped:
            sub.stop()
        reading.threads = [spawn(way.__name__, reading.read, way) for way in self.ways]
        for thread in reading.threads:
            thread.join()
        reading.close()

    def ask_to_stop(self, run):
        if self.reading:
            self.world.errand("stopper", self.reading.stop)

    def close(self):
        if self.reading:
            self.reading.run.was_stopped = True
            self.world.errand("closer", self.reading.close)

    def flush(self):
        if self.reading:
            self.world.errand("flusher", self.reading.flush_now)

    def signal(self):
        """A signal handler interrupts the main thread between two lines, and ends the subscription."""
        reading = self.reading
        if reading and sim.main in reading.threads and sim.until(lambda: sim.main.blocked_on is STALL, 0.5):
            if reading is not self.reading:
                return
            reading.run.was_stopped = True
            sim.main.signal_handler = self.dice.choice([reading.stop, reading.close])

    def look(self):
        if self.reading:
            self.world.errand("monitor", self.reading.look)

    def is_explained(self, run, error):
        if isinstance(error, ConfigError):
            return self.keeps_position and self.world.was_restored
        return super().is_explained(run, error)


def _topic_ids(service, stats):
    if not isinstance(stats, dict):
        return set(service.topics)
    return {service.topics_by_slug[slug].id for slug in stats}


class Reading:
    """What happens to one subscription."""

    def __init__(self, subscriber, run, sub):
        self.run = run
        self.threads = []
        self.topics_at_start = _topic_ids(subscriber.world.service, sub.stats())
        self._subscriber = subscriber
        self._world = subscriber.world
        self._dice = subscriber.dice
        self._sub = sub
        self._is_alone = len(subscriber.ways) == 1
        self._received = set()
        self._marked = set()
        self._topics_at_stop = None
        self._busy_at = 0.0
        self._main_thread = None

    def read(self, way):
        run = self.run
        if self._subscriber.reads_on_main_thread and self._main_thread is None:
            self._main_thread = sim.current
            sim.main = sim.current
        try:
            way(self)
        except ClosedError:
            require(run.was_stopped, "a failure looks like a stop: ClosedError")
        except ChatError as error:
            require(self._subscriber.is_explained(run, error), f"{way.__name__} raised {error!r}")
        else:
            require(run.was_stopped, "a failure looks like a stop: the loop just ended")
        if self._world.is_calm:
            require(since(max(run.stopped_at, self._busy_at)) < 0.8, "a stop was slow to end a loop")

    def stop(self):
        self._sub.stop()
        self.run.note_stop()
        if self._subscriber.all_topics:
            self._topics_at_stop = self._topics_at_stop or len(self._sub.stats())

    def close(self):
        began = sim.now
        self._sub.close()
        if self._topics_at_stop:
            require(len(self._sub.stats()) == self._topics_at_stop, "a topic was added after the stop")
        if self._is_undisturbed():
            require(since(began) < 0.8, "close() had to wait for a timeout")
            self._require_stored(self._marked, "close()")

    def look(self):
        stats = self._sub.stats()
        for topic in stats.values() if isinstance(stats, dict) else [stats]:
            require(topic.queued <= self._subscriber.options["max_queued"], "the queue is longer than max_queued")

    # The ways to read

    def loop(self):
        for d in self._sub:
            self._receive(d)
            self._finish([d])

    def poll(self):
        """Hold some deliveries, and finish them in any order."""
        held = []
        timeout = self._dice.choice([0, 0.05, 1.5])
        while True:
            began = sim.now
            if d := self._sub.get(min(timeout, 0.05) if held else timeout):
                self._receive(d)
                held.append(d)
            elif not held:
                require(sim.now - began >= timeout, "get() gave up before its timeout")
                self._pause()
            while held and (d is None or self._dice.random() < 0.4):
                self._finish([held.pop(self._dice.randrange(len(held)))])

    def batches(self):
        size = self._dice.choice([1, 3, 50])
        for batch in self._sub.batches(size, max_wait=self._dice.choice([0, 0.01, 0.4])):
            require(0 < len({d.message.id for d in batch}) == len(batch) <= size, f"a wrong batch: {batch}")
            for topic_id in {d.topic.id for d in batch}:
                sequences = [d.message.sequence for d in batch if d.topic.id == topic_id]
                require(sequences == sorted(sequences), f"a batch is out of order: {sequences}")
            for d in batch:
                self._receive(d)
            self._finish(batch)

    def drain(self):
        """Drain a few times, and then follow the stream."""
        for _ in range(3):
            stored = list(self._world.service.messages.values())
            idle = self._dice.choice([0.1, 0.3])
            began = sim.now
            try:
                for d in self._sub.drain(idle=idle):
                    self._receive(d)
                    self._finish([d])
            except RpcError as error:
                if self._subscriber.is_explained(self.run, error):
                    raise
                require(not self._world.is_calm, f"drain() raised {error!r}")
                continue
            is_certain = not (self.run.was_stopped or self._world.was_restored or self._world.has_lost_frames)
            # A stream whose reader stands still for `idle` seconds is a quiet one, as far as drain() can know.
            if self._is_alone and is_certain and stalls.of_readers_since(began) < idle / 2:
                left = [m.sequence for m in stored if m.topic_id in self.topics_at_start and self._subscriber.owes(m)]
                require(not left, f"drain() ended before {left}")
            self._pause()
        self.loop()

    def flush(self):
        for d in self._sub:
            self._receive(d)
            self._finish([d])
            self.flush_now()

    def flush_now(self):
        marked = self._marked.copy()
        began = sim.now
        try:
            self._sub.flush()
        except ChatError as error:
            sim.note(f"flush() raises {error!r}")
            require(not self._is_undisturbed() or self.run.was_stopped, f"flush() raised {error!r}")
            return
        sim.note("flush() returns")
        if self._is_undisturbed():
            require(since(began) < 0.8, "flush() had to wait for a timeout")
            self._require_stored(marked, "flush()")

    # What they share

    def _is_undisturbed(self):
        return self._world.is_calm and not self.run.was_replaced

    def _pause(self):
        self._world.pause()
        self._busy_at = sim.now

    def _receive(self, d):
        message = d.message
        self._world.advance(f"gets {message.sequence}")
        require(since(self.run.stopped_at) < 0.001, f"{message.sequence} was handed out after the stop")
        if self._is_undisturbed():
            require(message.id not in self._received, f"{message.sequence} was handed out twice")
        # Another thread could mark the message between its replay and this check.
        if self._subscriber.options["remember_marks"] and self._is_alone and not self._world.was_restored:
            was_in_hand = self._subscriber.ways[0] is Reading.poll
            require(was_in_hand or message.id not in self._marked, f"{message.sequence} came again after its mark")
        self._received.add(message.id)

    def _finish(self, deliveries):
        if self._subscriber.longest_work:
            sim.sleep(self._subscriber.longest_work * self._dice.random())
        ids = [d.message.id for d in deliveries]
        self._subscriber.handled.update(ids)
        counted = self._sub.mark_processed(deliveries if len(deliveries) > 1 else deliveries[0])
        self._world.advance(f"has marked {[d.message.sequence for d in deliveries]}: {counted}")
        self._busy_at = sim.now
        if counted:
            self._marked.update(ids)
        else:
            require(not self._is_undisturbed() or self.run.was_stopped, "a mark did not count")

    def _require_stored(self, marked, call):
        """Only messages that a stream has delivered can be acknowledged, so this leaves backfills out."""
        if self._subscriber.keeps_position:
            return
        for topic_id in self.topics_at_start:
            cursor = self._world.cursor(self._subscriber, topic_id)
            for message in self._world.service.messages_after(topic_id, cursor)[:1]:
                require(message.id not in marked, f"{call} returned before the mark of {message.sequence} was stored")

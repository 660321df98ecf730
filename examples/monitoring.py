"""An agent with Prometheus metrics, OpenTelemetry spans and Sentry reports.

    pip install prometheus-client sentry-sdk opentelemetry-sdk opentelemetry-instrumentation-grpc
    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt SENTRY_DSN=...
    python monitoring.py ops --port 9100    # in a container, add --host 0.0.0.0

Spans are printed as JSON lines; put your own exporter in its place. Without SENTRY_DSN, Sentry sends nothing.
Its reports show local variables, so they can hold the text of messages.

Alert on both of these. Only the first shows a message that is retried for ever:

    laichat_lag_seconds > 600
    max_over_time(laichat_connected[5m]) == 0
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

import sentry_sdk
from opentelemetry import trace
from opentelemetry.instrumentation.grpc import GrpcInstrumentorClient
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from prometheus_client import REGISTRY, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from laichat_client import Agent, Client, ClosedError, Delivery, InvalidArgumentError, MessageTooLargeError

ATTEMPT_SECONDS = Histogram("laichat_attempt_seconds", "Duration of attempts", ["topic"], buckets=[0.1, 1, 10, 60, 300])
tracer = trace.get_tracer(__name__)


@contextmanager
def observe(d: Delivery) -> Iterator[None]:
    """Wrap one attempt. The handler inherits the span and the Sentry scope, also if it is async."""
    where = {"messaging.destination.name": d.topic.slug, "messaging.message.id": d.message.id}
    with (
        ATTEMPT_SECONDS.labels(d.topic.slug).time(),
        tracer.start_as_current_span("attempt", kind=trace.SpanKind.CONSUMER, attributes=where),
        sentry_sdk.isolation_scope() as scope,
    ):
        scope.set_tags(where)
        try:
            yield
        except Exception as error:
            if not isinstance(error, ClosedError):  # That one only means that the agent is stopping.
                sentry_sdk.capture_exception(error)
            raise


class HealthCollector(Collector):
    """Reads ``health()`` at each scrape. That does no I/O, so it works in an outage too."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    def collect(self) -> Iterator[Metric]:
        health = self.agent.health()
        yield GaugeMetricFamily("laichat_connected", "Whether every topic is connected", health.connected)
        yield GaugeMetricFamily("laichat_busy_handlers", "Handlers at work", health.busy)
        yield GaugeMetricFamily("laichat_longest_handler_seconds", "The slowest of those", health.longest_handler)
        yield GaugeMetricFamily("laichat_lag_seconds", "Age of the oldest unfinished message", health.lag)
        yield CounterMetricFamily("laichat_processed_messages", "Messages marked", health.processed)
        yield CounterMetricFamily("laichat_failed_attempts", "Attempts that raised", health.failed)


def start_tracing() -> None:
    """Call before the client's first call: channels that already exist stay untraced."""
    provider = TracerProvider()  # It exports the last spans at exit.
    exporter = ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\n")
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    GrpcInstrumentorClient().instrument()


def build_agent(client: Client, topic: str) -> Agent:
    agent = Agent(client, topics=[topic], workers=8)
    agent.around(observe)

    @agent.on_message(r"^ping$")
    def pong(d: Delivery) -> None:
        d.reply("pong")

    @agent.on_message()
    async def echo(d: Delivery) -> None:
        try:
            await d.aio.reply(f"You said: {d.message.content}")
        except (InvalidArgumentError, MessageTooLargeError):  # A paste can be too long even for 50 parts.
            await d.aio.reply("Sorry, I cannot repeat that.")

    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer every person on a topic, with metrics, spans and reports.")
    parser.add_argument("topic")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=9100)
    args = parser.parse_args()
    sentry_sdk.init()
    start_tracing()
    with Client.from_env() as client:
        agent = build_agent(client, args.topic)
        REGISTRY.register(HealthCollector(agent))
        start_http_server(args.port, args.host)
        agent.run()

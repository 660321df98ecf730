"""The plain loop with OpenTelemetry: a span for each gRPC call, and one around each message.

    pip install opentelemetry-sdk opentelemetry-instrumentation-grpc
    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt
    python examples/tracing.py ops

Spans are printed as JSON lines; put your own exporter in its place. A Subscribe span appears when its
stream ends. Spans hold gRPC's errors as they came, so a token that the server repeats is not redacted.
"""

import argparse
import signal

from opentelemetry import trace
from opentelemetry.instrumentation.grpc import GrpcInstrumentorClient
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from laichat_client import AuthorType, Client

tracer = trace.get_tracer(__name__)


def start_tracing() -> None:
    """Call before the client's first call: channels that already exist stay untraced."""
    provider = TracerProvider()  # It exports the last spans at exit.
    exporter = ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\n")
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    GrpcInstrumentorClient().instrument()


def main(topic: str) -> None:
    with Client.from_env() as client, client.subscribe(topic) as sub:
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, lambda *_: sub.stop())
        for d in sub:
            if d.message.author_type is AuthorType.HUMAN:
                with tracer.start_as_current_span("answer", attributes={"messaging.message.id": d.message.id}):
                    d.reply(f"You said: {d.message.content}")
            sub.mark_processed(d)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer every person on a topic, and print the spans.")
    parser.add_argument("topic")
    start_tracing()
    main(parser.parse_args().topic)

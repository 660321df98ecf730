"""Ways to break the fake, each against one rule. They take a ``FakeService`` and change it in place."""

import itertools

from laichat_client import AuthorType
from laichat_client._proto import chat_pb2 as pb
from laichat_client.testing.service import Refusal


def wrap(method):
    """Turn ``function(call, request, service)`` into a way to break that method of the fake's service."""

    def decorate(function):
        def apply(fake):
            service = fake.server._service
            original = getattr(service, method)

            def broken(agent, request):
                return function(lambda changed: original(agent, changed), request, service)

            setattr(service, method, broken)

        apply.__name__ = function.__name__
        return apply

    return decorate


def filter_frames(function):
    """Turn a generator over a stream's decoded frames into a way to break every stream."""

    def apply(fake):
        original = fake.server._frontend._frames

        def frames(request, context):
            for frame in function(map(pb.DeliveryMessage.FromString, original(request, context))):
                yield frame.SerializeToString()

        fake.server._frontend._frames = frames

    apply.__name__ = function.__name__
    return apply


# Streams


@filter_frames
def sends_no_marker(frames):
    yield from itertools.islice(frames, 1, None)


@filter_frames
def begins_with_another_frame(frames):
    yield pb.DeliveryMessage()
    yield from frames


@filter_frames
def hides_own_posts(frames):
    yield from (frame for frame in frames if frame.message.author_type != AuthorType.AGENT)


@filter_frames
def puts_the_id_only_on_the_marker(frames):
    yield next(frames)
    for frame in frames:
        frame.subscription_id = ""
        yield frame


@filter_frames
def puts_no_id_on_the_marker(frames):
    next(frames)
    yield pb.DeliveryMessage(ready=True)
    yield from frames


@filter_frames
def ends_a_replaced_stream_cleanly(frames):
    try:
        yield from frames
    except Refusal:
        return


def never_ends_a_replaced_stream(fake):
    fake.server.delay_takeover_notice(600)


@filter_frames
def loses_a_racing_post(frames):
    yield from (frame for frame in frames if "race 2 " not in frame.message.content)


@filter_frames
def swaps_racing_posts(frames):
    for frame in frames:
        if "race" in frame.message.content:
            yield next(frames)
        yield frame


@wrap("open_stream")
def forgets_an_unacknowledged_cursor(call, request, service):
    service.cursors.clear()
    return call(request)


# ACKs


@wrap("Acknowledge")
def accepts_a_stale_ack(call, request, service):
    request.subscription_id = service.active_streams()[0].id
    return call(request)


def never_answers_an_ack(fake):
    fake.delay("Acknowledge", 600)


@wrap("Acknowledge")
def wants_ready_in_an_ack(call, request, service):
    raise Refusal("INVALID_ARGUMENT", "ready is required")


@wrap("Acknowledge")
def returns_no_cursor(call, request, service):
    call(request)
    return pb.AcknowledgeResponse()


@wrap("Acknowledge")
def refuses_a_repeated_ack(call, request, service):
    if request.last_ack_sequence in service.cursors.values():
        raise Refusal("FAILED_PRECONDITION", "the cursor must advance")
    return call(request)


# Posts


@wrap("AgentPostMessage")
def wants_uuids_as_keys(call, request, service):
    if request.idempotency_key.count("-") == 1:
        raise Refusal("INVALID_ARGUMENT", "the key must be a UUID")
    return call(request)


@wrap("AgentPostMessage")
def ignores_keys(call, request, service):
    service._by_key.clear()
    return call(request)


@wrap("AgentPostMessage")
def never_says_duplicated(call, request, service):
    return pb.PostMessageResponse(message=call(request).message)


@wrap("AgentPostMessage")
def keys_on_the_content_too(call, request, service):
    request.idempotency_key += request.content
    return call(request)


@wrap("AgentPostMessage")
def overwrites_the_content(call, request, service):
    response = call(request)
    response.message.content = request.content
    return response


@wrap("AgentPostMessage")
def fails_inside_on_a_long_post(call, request, service):
    if len(request.content) > 4000:
        raise Refusal("INTERNAL", "value too long for type character varying(4000)")
    return call(request)


@wrap("AgentPostMessage")
def limits_bytes(call, request, service):
    if len(request.content.encode()) > 4096:
        raise Refusal("INVALID_ARGUMENT", "too long")
    return call(request)


# Reads


@wrap("History")
def includes_the_upper_bound(call, request, service):
    if 0 < request.before_sequence < 2**62:
        request.before_sequence += 1
    return call(request)


@wrap("History")
def includes_the_lower_bound(call, request, service):
    if request.after_sequence > 1:
        request.after_sequence -= 1
    return call(request)


@wrap("History")
def pages_backward_oldest_first(call, request, service):
    page = call(request)
    page.messages.sort(key=lambda message: message.sequence)
    return page


@wrap("History")
def overflows_on_the_largest_bound(call, request, service):
    return pb.HistoryResponse() if request.before_sequence > 2**31 else call(request)


@wrap("History")
def refuses_a_large_limit(call, request, service):
    if request.limit > 200:
        raise Refusal("INVALID_ARGUMENT", "limit must be at most 200")
    return call(request)


@wrap("History")
def ignores_the_limit(call, request, service):
    request.limit = 0
    return call(request)


@wrap("History")
def never_has_more(call, request, service):
    return pb.HistoryResponse(messages=call(request).messages)


@wrap("GetMyParticipant")
def has_no_profiles(call, request, service):
    raise Refusal("UNIMPLEMENTED", "unknown method")


@wrap("GetMyParticipant")
def leaves_out_the_agent_id(call, request, service):
    return pb.Participant(author_id=call(request).author_id)


@wrap("GetMyParticipant")
def gives_another_author_id(call, request, service):
    return pb.Participant(author_id=service.participant("other").author_id, agent_id="bot")

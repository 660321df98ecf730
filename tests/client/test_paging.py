"""Reading a topic from its very start, which takes two calls."""

from ..support import broken
from ..support.waiting import sequences, take


def post_two_after_the_first_read(fake):
    @broken.wrap("History")
    def read_and_post(call, request, service):
        page = call(request)
        if not service.messages:
            fake.say(2)
        return page

    read_and_post(fake)


def test_history_from_the_start_never_skips_the_services_first_message(fake):
    post_two_after_the_first_read(fake)
    assert [message.sequence for message in fake.client().history("ops", after=0)] in ([1], [1, 2])


def test_a_subscription_from_the_start_never_skips_the_services_first_message(fake):
    post_two_after_the_first_read(fake)
    assert sequences(take(fake.client().subscribe("ops", after=0), 2)) == [1, 2]

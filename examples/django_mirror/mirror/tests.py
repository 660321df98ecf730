import threading
import uuid
from unittest import mock

from django.contrib.auth.models import User
from django.test import TestCase

from laichat_client import AuthorType, whole_texts
from laichat_client.testing import FakeChatServer

from .management.commands.mirror import mirror
from .models import Message


class MirrorTests(TestCase):
    def setUp(self):
        self.chat = FakeChatServer(max_content=4000)
        self.addCleanup(self.chat.close)
        self.chat.add_topic("ops")
        self.chat.rewind("mirror", "ops")  # So that wait_until_processed() accepts messages from before the start.
        self.root = self.chat.say("ops", "The disk is full.", author="Alice")
        self.url = f"/threads/{self.root.id}/"
        patch = mock.patch("mirror.views.get_client", return_value=self.chat.client("mirror"))
        patch.start()
        self.addCleanup(patch.stop)
        self.client.force_login(User.objects.create_user("visitor"))
        self.mirror_up_to(self.root)

    def mirror_up_to(self, message):
        """Run the mirror on this thread, which has the test's transaction, and end it from another."""
        client = self.chat.client("mirror")

        def close_when_done():
            with client:
                self.chat.wait_until_processed("mirror", message, timeout=30)

        threading.Thread(target=close_when_done).start()
        mirror(client)

    def comments(self):
        return [m.content for m in self.chat.messages("ops") if m.reply_to_message_id == self.root.id]

    def test_a_second_run_adds_what_is_new(self):
        reply = self.chat.say("ops", "Which one?", reply_to=self.root)
        self.mirror_up_to(reply)
        rows = Message.objects.order_by("sequence").values_list("data__content", "parent_id")
        self.assertEqual(list(rows), [("The disk is full.", None), ("Which one?", uuid.UUID(self.root.id))])

    def test_a_page_shows_one_thread_with_its_authors(self):
        self.chat.say("ops", "Lunch?")
        self.mirror_up_to(self.chat.say("ops", "Which one?", author="Bob", reply_to=self.root))
        self.assertContains(self.client.get("/"), self.url)
        page = self.client.get(self.url)
        self.assertRegex(page.content.decode(), r"(?s)Alice.*The disk is full.*Bob.*Which one")
        self.assertNotContains(page, "Lunch?")

    def test_pages_show_long_texts_whole_and_no_notes_or_unfinished_texts(self):
        text = "word " * 2000 + "end"
        writer = self.chat.client("writer")
        root = writer.post_message("ops", text, split=True).message
        for fragment, parent in [("⟦⏳⟧ Thinking", root), ("⟦1/…⟧\nHalf", root), ("⟦1/…⟧\nHalf", None)]:
            last = self.chat.say("ops", fragment, author="writer", author_type=AuthorType.AGENT, reply_to=parent)
        self.mirror_up_to(last)
        for url, shown in [("/", "word word"), (f"/threads/{root.id}/", text)]:
            page = self.client.get(url)
            self.assertContains(page, shown)
            self.assertNotRegex(page.content.decode(), "⟦|Thinking|Half")

    def test_a_long_comment_is_posted_in_parts(self):
        self.client.post(self.url, {"text": "x" * 9000, "nonce": uuid.uuid4()})
        self.assertEqual(list(whole_texts(self.chat.messages("ops")))[-1].content, "visitor: " + "x" * 9000)

    def test_text_from_the_chat_stays_text(self):
        root = self.chat.say("ops", "<script>alert(1)</script>", author="<i>Bob</i>")
        self.mirror_up_to(root)
        for url in ("/", f"/threads/{root.id}/"):
            page = self.client.get(url)
            self.assertContains(page, "&lt;script&gt;")
            self.assertNotRegex(page.content.decode(), "<script>|<i>")

    def test_a_thread_is_readable_while_the_chat_is_down(self):
        self.chat.fail_next("BatchGetParticipants", "UNAVAILABLE", count=1000)
        with self.assertLogs("mirror.views"):
            self.assertContains(self.client.get(self.url), "The disk is full.")

    def test_a_thread_takes_many_comments(self):
        for text in ("Looking.", "Fixed."):
            self.assertRedirects(self.client.post(self.url, {"text": text, "nonce": uuid.uuid4()}), self.url)
        self.assertEqual(self.comments(), ["visitor: Looking.", "visitor: Fixed."])

    def test_a_form_that_is_sent_again_after_a_failure_posts_once(self):
        form = {"text": "Fixed.", "nonce": uuid.uuid4()}
        # Twice, since the SDK repeats such a call once.
        self.chat.fail_next("AgentPostMessage", "INTERNAL", count=2, after_commit=True, details="db7.internal")
        with self.assertLogs("mirror.views"), self.assertLogs("django.request"):
            page = self.client.post(self.url, form)
        self.assertContains(page, form["nonce"], status_code=503)
        self.assertNotContains(page, "db7", status_code=503)
        self.assertRedirects(self.client.post(self.url, form), self.url)
        self.assertEqual(self.comments(), ["visitor: Fixed."])

    def test_a_bad_comment_posts_nothing(self):
        for text in ("", " \n", "a\0b", "x" * 630_000):
            self.assertContains(self.client.post(self.url, {"text": text, "nonce": uuid.uuid4()}), "errorlist")
        self.assertEqual(self.comments(), [])

    def test_a_stranger_can_neither_read_nor_comment(self):
        self.client.logout()
        self.assertRedirects(self.client.get("/"), "/login/?next=/")
        page = self.client.post(self.url, {"text": "Hello.", "nonce": uuid.uuid4()})
        self.assertRedirects(page, f"/login/?next={self.url}")
        self.assertEqual(self.comments(), [])

import logging
import uuid
from collections.abc import Iterable

from django import forms
from django.contrib.auth.decorators import login_required
from django.db.models import F, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_list_or_404, redirect, render

import laichat_client as chat

from .chat import get_client
from .models import Message

log = logging.getLogger(__name__)


class CommentForm(forms.Form):
    text = forms.CharField(widget=forms.Textarea, max_length=20_000)
    nonce = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4)


@login_required
def index(request: HttpRequest) -> HttpResponse:
    newest = Message.objects.filter(parent_id=None).order_by("-sequence").values("id")[:50]
    # The later parts of a long text are replies to its first.
    rows = Message.objects.filter(Q(parent_id=None) | Q(parent_id=F("root_id")), root_id__in=newest)
    rows = rows.order_by("sequence")
    topics = {str(row.id): row.topic for row in rows}
    roots = [(topics[text.id], text) for text in reversed(texts_in(rows)) if not text.reply_to_message_id]
    return render(request, "mirror/index.html", {"roots": roots})


@login_required
def thread(request: HttpRequest, root_id: uuid.UUID) -> HttpResponse:
    messages = get_list_or_404(Message.objects.order_by("sequence"), root_id=root_id)
    form = CommentForm(request.POST if request.method == "POST" else None)
    status = 200
    if form.is_valid():
        content = f"{request.user.get_username()}: {form.cleaned_data['text']}"  # It is posted as the agent.
        # A post that failed may have been stored. With this key, sending the same form again stores it once.
        key = f"comment-{uuid.uuid5(form.cleaned_data['nonce'], f'{root_id} {content}')}"
        try:
            # Not reply(), which answers a message only once.
            get_client().post_message(messages[0].topic, content, reply_to=root_id, idempotency_key=key, split=True)
            return redirect("thread", root_id)
        except chat.ChatError as error:
            log.warning("the comment failed: %s", error)  # Only here, since it can name internal hosts.
            form.add_error(None, "The chat did not confirm your comment. It is safe to send it again.")
            status = 503
    texts = texts_in(messages)
    names = author_names(texts)
    rows = [(text, names.get(text.author_id, "Unknown author")) for text in texts]
    return render(
        request, "mirror/thread.html", {"topic": messages[0].topic, "rows": rows, "form": form}, status=status
    )


def texts_in(rows: Iterable[Message]) -> list[chat.Message]:
    """Join long texts, and leave out progress notes and unfinished texts. The rows must be oldest first."""
    return list(chat.whole_texts(chat.Message.from_dict(row.data) for row in rows))


def author_names(messages: list[chat.Message]) -> dict[str, str]:
    try:
        authors = get_client().get_participants({m.author_id for m in messages if m.author_id}, timeout=2)
    except chat.ChatError as error:  # The copy stays readable while the chat is down.
        log.warning("the authors' names are unavailable: %s", error)
        return {}
    return {author_id: author.name for author_id, author in authors.items()}

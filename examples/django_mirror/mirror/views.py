import logging
import uuid

from django import forms
from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_list_or_404, redirect, render

from laichat_client import ChatError, InvalidArgumentError, MessageTooLargeError

from .chat import get_client
from .models import Message

log = logging.getLogger(__name__)


class CommentForm(forms.Form):
    text = forms.CharField(widget=forms.Textarea, max_length=4000)
    nonce = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4)


@login_required
def index(request: HttpRequest) -> HttpResponse:
    roots = Message.objects.filter(parent_id=None).order_by("-sequence")[:50]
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
            get_client().post_message(messages[0].topic, content, reply_to=root_id, idempotency_key=key)
            return redirect("thread", root_id)
        except (InvalidArgumentError, MessageTooLargeError):
            form.add_error("text", "The chat refused this text. Try a shorter one.")
        except ChatError as error:
            log.warning("the comment failed: %s", error)  # Only here, since it can name internal hosts.
            form.add_error(None, "The chat did not confirm your comment. It is safe to send it again.")
            status = 503
    names = author_names(messages)
    rows = [(message, names.get(message.author_id, "Unknown author")) for message in messages]
    return render(
        request, "mirror/thread.html", {"topic": messages[0].topic, "rows": rows, "form": form}, status=status
    )


def author_names(messages: list[Message]) -> dict[str, str]:
    try:
        authors = get_client().get_participants({m.author_id for m in messages if m.author_id}, timeout=2)
    except ChatError as error:  # The copy stays readable while the chat is down.
        log.warning("the authors' names are unavailable: %s", error)
        return {}
    return {author_id: author.name for author_id, author in authors.items()}

from django.db import models


class Message(models.Model):
    """Only the mirror may add rows: it resumes after each topic's newest one."""

    id = models.UUIDField(primary_key=True)
    topic = models.TextField()
    sequence = models.BigIntegerField()
    root_id = models.UUIDField(db_index=True)
    parent_id = models.UUIDField(null=True)
    data = models.JSONField()  # From to_dict(). It may be a part of a long text, or a progress note.

    class Meta:
        indexes = (models.Index(fields=["topic", "sequence"], name="message_position"),)


class Todo(models.Model):
    message_id = models.UUIDField(unique=True)
    text = models.TextField()

from django.db import models


class Message(models.Model):
    """Only the mirror may add rows: it resumes after each topic's newest one."""

    id = models.UUIDField(primary_key=True)
    topic = models.TextField()
    sequence = models.BigIntegerField()
    root_id = models.UUIDField(db_index=True)
    parent_id = models.UUIDField(null=True)
    author_id = models.TextField()  # Names change, so the page looks them up.
    content = models.TextField()
    created_at = models.DateTimeField()

    class Meta:
        indexes = (models.Index(fields=["topic", "sequence"], name="message_position"),)


class Todo(models.Model):
    message_id = models.UUIDField(unique=True)
    text = models.TextField()

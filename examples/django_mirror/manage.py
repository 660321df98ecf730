"""A Django project that keeps a copy of the whole chat in PostgreSQL, and shows its threads.

    pip install ../.. django 'psycopg[binary]' gunicorn
    export PGHOST=localhost PGUSER=mirror PGPASSWORD=... PGDATABASE=mirror
    export LAICHAT_ADDRESS=chat.example.com:443 LAICHAT_TOKEN_FILE=token.txt
    export DJANGO_SECRET_KEY=$(openssl rand -hex 32)

    python manage.py migrate
    python manage.py createsuperuser
    python manage.py mirror                                   # exactly one
    gunicorn --preload --workers 2 --threads 8 mirror.wsgi    # http://localhost:8000/
    LAICHAT_TOKEN_FILE=other.txt python manage.py todos       # an agent that uses the ORM
    python manage.py test                                     # on a fake chat server

The site never subscribes, so it can share the mirror's token. The agent needs its own, or each would evict the other.
With ``--worker-class gevent``, leave out ``--preload`` or patch in gunicorn's config file: Django's ORM needs that.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mirror.settings")
    execute_from_command_line()

"""The code samples of the README and the manual, exactly as a reader would paste them."""

import re
import sqlite3
import textwrap
from contextlib import closing, suppress

from .waiting import ROOT

PAGES = [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]


def samples(language):
    return {
        f"{page.stem}_{number}".replace("-", "_"): textwrap.dedent(body)
        for page in PAGES
        for number, body in enumerate(
            re.findall(rf"code-block:: {language}\n((?:\n|   .*\n)+)", page.read_text(encoding="utf-8"))
        )
    }


def sample(page, containing):
    """Return the page's one Python sample that holds this text."""
    (source,) = [text for name, text in samples("python").items() if name.startswith(page) and containing in text]
    return source


README_LOOP = sample("README", "for d in sub:")
README_AGENT = sample("README", "Agent(")
README_MIRROR = sample("README", "sqlite3")


def mirrored(folder, columns="sequence, content"):
    """Return what the README's mirror has stored so far."""
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(folder / "chat.db")) as db:
        return db.execute(f"SELECT {columns} FROM chat ORDER BY sequence").fetchall()
    return []

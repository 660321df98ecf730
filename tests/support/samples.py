"""The code samples of the README and the manual, exactly as a reader would paste them."""

import re
import sqlite3
import textwrap
from contextlib import closing, suppress
from typing import NamedTuple

from .waiting import ROOT

PAGES = [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]


class Block(NamedTuple):
    language: str
    caption: str
    text: str


def blocks(page):
    """Return the page's code blocks in order."""
    pattern = r"code-block:: (\w+)\n(?:   :caption: (.*)\n)?((?:\n|   .*\n)+)"
    found = re.findall(pattern, page.read_text(encoding="utf-8"))
    return [Block(language, caption, textwrap.dedent(body).strip("\n") + "\n") for language, caption, body in found]


def samples(language):
    return {
        f"{page.stem}_{number}".replace("-", "_"): block.text
        for page in PAGES
        for number, block in enumerate(block for block in blocks(page) if block.language == language)
    }


def sample(page, containing):
    """Return the page's one Python sample that holds this text."""
    (source,) = [text for name, text in samples("python").items() if name.startswith(page) and containing in text]
    return source


README_ECHO = sample("README", "You said")
README_AGENT = sample("README", "openai")
MIRROR = sample("mirrors", "sqlite3")


def mirrored(folder, columns="sequence, content"):
    """Return what the manual's mirror has stored so far."""
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(folder / "chat.db")) as db:
        return db.execute(f"SELECT {columns} FROM chat ORDER BY sequence").fetchall()
    return []

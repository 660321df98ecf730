"""Cutting a text into parts and joining it again, without a server."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laichat_client import Message, whole_texts
from laichat_client._calls import keys
from laichat_client._texts import marks
from laichat_client._texts.cutting import cut, ways_to_cut
from laichat_client._texts.fences import Fences

from ..support.texts import essay

FAMILY = "👩🏽‍👩‍👧‍👦"
PIECES = [
    *["word", "你好世界", "שלום עולם", "مرحبا", FAMILY, "🇯🇵🇧🇷", "e\u0301", "x" * 170, "🙂" * 90, "`", "~"],
    *[" ", "\n", "\n\n", "\r\n", "\t", "\u3000"],
    *["```", "\n```\n", "\n```", "```python\n", "\n```python\n", "\n   ~~~~ sh x\n", "\n~~~~\n", "\n" + "`" * 12],
    *["⟦1/…⟧\n", "\n⟦2/2⟧\n", "⟦⏳⟧ "],
]
SEEDED = settings(max_examples=150, derandomize=True, database=None, deadline=None)
_sequences = itertools.count(1)


def texts_of(pieces):
    def repeat(chosen, length):
        return ("".join(chosen) * length)[:length]

    return st.builds(repeat, st.lists(st.sampled_from(pieces), min_size=1, max_size=60), st.integers(600, 3000))


def message(content, parent=None, author="bot", author_type="AGENT", delegation=None):
    sequence = next(_sequences)
    return Message.from_dict(
        {
            "id": f"m{sequence}",
            "sequence": sequence,
            "topic_id": "t",
            "author_id": author,
            "author_type": author_type,
            "source": "AGENT",
            "content": content,
            "reply_to_message_id": parent and parent.id,
            "root_message_id": "root",
            "reply_depth": parent.reply_depth + 1 if parent else 0,
            "created_at": f"2030-01-01T00:00:00.{sequence:06d}+00:00",
            "delegation": delegation,
        }
    )


def as_stored(contents, parent=None):
    head = message(contents[0], parent)
    return [head, *(message(content, head) for content in contents[1:])]


def contents(text, size=500):
    return [part.content() for part in cut(text, size, Fences(text))]


def seen(messages):
    return [text.content for text in whole_texts(messages)]


@SEEDED
@given(texts_of([*PIECES, " " * 300]))
def test_joining_gives_any_text_back_and_no_part_is_longer_than_the_first(text):
    parts = contents(text)
    assert seen(as_stored(parts)) == [text]
    assert max(map(len, parts)) == len(parts[0]) <= 500
    assert max(len(part.encode()) for part in parts) == len(parts[0].encode())


@SEEDED
@given(texts_of([f"{piece}." if piece.isspace() else piece for piece in PIECES]))
def test_a_server_that_trims_loses_nothing_inside_a_text(text):
    text = text.rstrip()
    assert seen(as_stored([part.strip() for part in contents(text)])) == [text]


@pytest.mark.parametrize("offset", range(430, 475))
def test_the_texts_own_fences_survive_wherever_the_cut_falls(offset):
    for fences in ("\n```\n```py\n", "\n``````py\n", "\n```\n\n```\n"):
        for start in ("", "```\n"):
            text = start + "x" * offset + fences + "y" * 600
            assert seen(as_stored(contents(text))) == [text]


def test_a_cut_prefers_a_paragraph_then_a_line_then_a_space_in_the_last_quarter():
    def first_body(*separators):
        return contents("a" * 380 + "".join(f"{one}{'b' * 20}" for one in separators) + "c" * 400)[0][6:]

    assert first_body("\n\n", "\n", " ") == "a" * 380
    assert first_body(" ", "\n", " ") == "a" * 380 + " " + "b" * 20
    assert first_body(" ") == "a" * 380
    assert len(contents("a" * 100 + "\n\n" + "b" * 900)[0]) > 400


@pytest.mark.parametrize("cluster", [FAMILY, "🇯🇵", "e\u0301\u0323", "\u1112\u1161\u11ab", "1\ufe0f\u20e3"])
def test_a_cut_never_goes_through_an_emoji_or_a_letter(cluster):
    for padding in range(len(cluster)):
        for part in contents("x" * padding + cluster * 400):
            assert part.partition("\n")[2].lstrip("x").replace(cluster, "") == ""


def test_every_part_of_a_code_block_is_a_code_block():
    parts = contents("Here:\n```python\n" + "    print(1)\n" * 100 + "```\nDone.")
    assert len(parts) > 2
    assert all(part.count("```") == 2 and "```python\n    print(1)\n" in part for part in parts)


def test_the_sizes_halve_and_are_doubled_for_a_huge_text():
    def first_sizes(length):
        return [round(len(parts[0].content()), -2) for parts in ways_to_cut("x" * length)]

    assert first_sizes(12_000) == [4000, 2000, 1000, 500]
    assert first_sizes(1500) == [1000, 500]
    assert first_sizes(150_000) == [4000]
    assert first_sizes(1_000_000) == [256_000, 128_000, 64_000, 32_000]
    assert first_sizes(400) == []


def test_ten_megabytes_are_cut_and_joined():
    text = (essay(9000) + "\n```\n" + "猫🙂" * 500) * 1000
    assert seen(as_stored([part.content() for part in next(ways_to_cut(text))])) == [text]


# Format version 3. Servers have stored these, so no literal here may change.


def test_the_marks_and_added_fences_never_change():
    assert seen(as_stored(["⟦1/…⟧\nOne", "⟦2/…⟧\n two", "⟦3/3⟧\n\n\nthree"])) == ["One two\n\nthree"]
    assert seen(as_stored(["⟦1/…⟧\nstale", "⟦1/1⟧\nShort"])) == ["Short"]
    fenced = ["⟦1/…⟧\n```py\na\n```", "⟦2/…⟧\n```py\nb\n```", "⟦3/3⟧\n```py \n c\n```"]
    assert seen(as_stored(fenced)) == ["```py\na\nb c\n```"]
    assert seen([message("⟦⏳⟧ Working", message("?"))]) == []
    assert contents("a" * 400 + " " + "b" * 300 + " " + "c" * 300) == [
        "⟦1/…⟧\n" + "a" * 400,
        "⟦2/…⟧\n " + "b" * 300,
        "⟦3/3⟧\n " + "c" * 300,
    ]


def test_the_keys_of_parts_and_notes_never_change():
    message_id = "0b9c2f0e-6d1a-4c57-9a43-5f1e8d7c2b10"
    assert keys.note_key(message_id, "reply", 1) == "note-659466f67c3307f7df3e903922644fe3"
    assert keys.part_key(message_id, 2) == "part-489f376fe23161feaab3f44e2ce9d549"
    assert keys.last_part_key("daily-2030-01-01") == "last-c070b3b5666a91b5ea1d2fabc42acdc4"
    assert keys.next_key("daily-2030-01-01") == "next-c070b3b5666a91b5ea1d2fabc42acdc4"


# Joining


def test_a_joined_text_has_its_heads_place_and_its_last_parts_time():
    question = message("?", author_type="HUMAN")
    head, middle, last = as_stored(["⟦1/…⟧\na", "⟦2/…⟧\nb", "⟦3/3⟧\nc"], question)
    comment = message("Why b?", middle, author_type="HUMAN")
    _, text, reply = whole_texts([question, head, middle, last, comment])
    assert (text.id, text.reply_to_message_id, text.reply_depth) == (head.id, question.id, 1)
    assert (text.sequence, text.created_at) == (last.sequence, last.created_at)
    assert reply.reply_to_message_id == head.id


def test_texts_that_are_posted_side_by_side_do_not_mix():
    one = message("⟦1/…⟧\na")
    other = message("⟦1/…⟧\nx")
    rest = [message("⟦2/…⟧\ny", other), message("⟦2/…⟧\nb", one), message("⟦3/3⟧\nc", one)]
    assert seen([one, other, *rest]) == ["abc"]


def test_nobody_else_can_add_to_a_text_or_type_a_mark():
    head = message("⟦1/…⟧\na")
    forged = [
        message("⟦2/…⟧\nB", head, author="rival"),
        message("⟦2/2⟧\nB", head, author="rival"),
        message("⟦2/2⟧\nB", head, author="bot", author_type="HUMAN"),
        message("⟦⏳⟧ x", head, author_type="INTEGRATION"),
        message("⟦1/…⟧\nx", head, delegation={"target_author_id": "dba", "kind": "INVESTIGATE"}),
    ]
    rest = [message("⟦2/…⟧\nb", head), message("⟦3/3⟧\nc", head)]
    assert seen([head, *forged, *rest]) == [one.content for one in forged[1:]] + ["abc"]


def test_a_last_part_that_does_not_join_is_an_ordinary_message():
    head, _, last = as_stored(["⟦1/…⟧\na", "⟦2/…⟧\nb", "⟦3/3⟧\nc"])
    assert list(whole_texts([head, last])) == [last]
    assert seen([message("⟦1/1⟧\nShort", head)]) == ["Short"]


@SEEDED
@given(st.lists(st.sampled_from(["⟦1/…⟧", "⟦2/2⟧", "⟦1/1⟧", "⟦⏳⟧", " ", "\n", "\xa0", "x"]), min_size=1).map("".join))
def test_an_escaped_text_is_never_a_part_or_a_note_even_after_trimming(text):
    head = message("⟦1/…⟧\na")
    posted = message(marks.escape(text).strip(), head)
    assert list(whole_texts([head, posted])) == [posted]


def test_whole_texts_refuses_what_would_lose_long_texts_in_silence():
    parts = as_stored(["⟦1/…⟧\na", "⟦2/2⟧\nb"])
    with pytest.raises(ValueError, match=r"oldest first.*after= or since="):
        seen(reversed(parts))
    with pytest.raises(TypeError, match="Message objects, not dict"):
        seen([parts[0].to_dict()])
    with pytest.raises(TypeError, match="not Message"):
        whole_texts(parts[0])

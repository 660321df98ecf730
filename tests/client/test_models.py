import base64
import inspect
import json
import pickle
import typing
import zlib
from datetime import datetime, timezone

import pytest

import laichat_client
from laichat_client import (
    AuthorType,
    ChatError,
    Delegation,
    HandlerError,
    MembershipChange,
    Message,
    MessageSource,
    Participant,
    PostResult,
    RpcError,
    Topic,
    UnavailableError,
)
from laichat_client._calls.keys import reply_key
from laichat_client._proto import chat_pb2 as pb

# Users have stored data of these shapes. Add cases; never change one.
STORED_MESSAGE = {
    "id": "0b6f6c1e-6d0c-4a53-9a43-1c2f5f0e7a11",
    "sequence": 9007199254740993,
    "topic_id": "7d1f0c52-2a0b-4a0e-8a57-3f6f1f0c9b22",
    "author_id": "c3a1d7be-55e4-4c1b-b0d2-6e9a8c4d5e33",
    "author_type": "AGENT",
    "source": "AGENT",
    "content": "Проверь диск\n",
    "reply_to_message_id": "5e2d9a40-91c7-4f6d-a3b8-7c0e1d2f3a44",
    "root_message_id": "5e2d9a40-91c7-4f6d-a3b8-7c0e1d2f3a44",
    "reply_depth": 1,
    "created_at": "2023-11-14T22:13:20.123456+00:00",
    "delegation": {"target_author_id": "f4b8e6d2-0c3a-4e7f-9d15-8a2b6c7d8e55", "kind": "INVESTIGATE"},
}
STORED_SPARSE_MESSAGE = {
    **STORED_MESSAGE,
    "author_type": 9,
    "source": "UNSPECIFIED",
    "reply_to_message_id": None,
    "created_at": None,
    "delegation": None,
}
STORED_TOPIC = {"id": "t", "slug": "ops", "display_name": "Ops", "created_at": "1970-01-01T00:00:00.000000+00:00"}
STORED_PARTICIPANT = {
    "author_id": "a",
    "author_type": "AGENT",
    "display_name": "Mira",
    "aliases": {"ru": "Мира"},
    "role": "Coordinator",
    "bio": "Routes work.",
    "status_text": "busy",
    "avatar_hash": "ab12",
    "online": True,
    "last_seen_at": None,
    "profile_version": 3,
    "presence_version": 4,
    "agent_id": "coordinator",
    "created_at": "2023-11-14T22:13:20.000000+00:00",
    "updated_at": "2023-11-14T22:13:21.000001+00:00",
}
STORED = [
    (Message, STORED_MESSAGE),
    (Message, STORED_SPARSE_MESSAGE),
    (Topic, STORED_TOPIC),
    (Participant, STORED_PARTICIPANT),
]


@pytest.mark.parametrize(("model", "data"), STORED)
def test_stored_data_opens_whole(model, data):
    assert json.dumps(model.from_dict(data).to_dict()) == json.dumps(data)


def test_results_are_stored_as_plain_data():
    assert PostResult(Message.from_dict(STORED_MESSAGE), True).to_dict() == {
        "message": STORED_MESSAGE,
        "duplicated": True,
    }
    assert MembershipChange(("t",), 1, 2).to_dict() == {"topic_ids": ["t"], "added": 1, "removed": 2}


def test_the_derivation_of_reply_keys_never_changes():
    assert reply_key(STORED_MESSAGE["id"], "reply") == "reply-d74de43816de43a043982835107731eb"
    assert reply_key(STORED_MESSAGE["id"], "итог") == "reply-61fcdfb9b78088c4eb0ff0a7d8cd8c3d"


@pytest.mark.parametrize(("model", "data"), STORED)
def test_models_are_immutable_comparable_hashable_and_picklable(model, data):
    value = model.from_dict(data)
    copy = pickle.loads(pickle.dumps(value))
    assert copy == value and {copy, value} == {value}
    assert value != model.from_dict({**data, "created_at": "2000-01-01T00:00:00Z"})
    assert list(data) == [field.name for field in model._PROTO.DESCRIPTOR.fields]
    for name in [*data, "other"]:
        with pytest.raises(AttributeError):
            setattr(value, name, None)


def test_fields_have_python_types():
    message = Message.from_dict(STORED_MESSAGE)
    sparse = Message.from_dict(STORED_SPARSE_MESSAGE)
    assert message.created_at == datetime(2023, 11, 14, 22, 13, 20, 123456, timezone.utc)
    assert message.author_type is AuthorType.AGENT and message.source is MessageSource.AGENT
    assert message.delegation == Delegation("f4b8e6d2-0c3a-4e7f-9d15-8a2b6c7d8e55", "INVESTIGATE")
    assert sparse.created_at is sparse.delegation is sparse.reply_to_message_id is None


def test_a_time_with_nanoseconds_survives_the_round_trip():
    message = Message(pb.Message(id="m", created_at={"seconds": 1, "nanos": 999_999_999}))
    assert message.created_at.microsecond == 999_999
    assert Message.from_dict(message.to_dict()) == message


@pytest.mark.parametrize("enum", [AuthorType, MessageSource])
def test_enums_match_the_proto_and_keep_unknown_values(enum):
    in_proto = pb.DESCRIPTOR.enum_types_by_name[enum.__name__].values
    assert {member.name: member.value for member in enum} == {v.name.split("_")[-1]: v.number for v in in_proto}
    unknown = pickle.loads(pickle.dumps(enum(77)))
    assert (unknown.name, unknown.value, type(unknown)) == ("UNKNOWN_77", 77, enum)


@pytest.mark.parametrize(
    ("field", "value"),
    [("sequence", "1"), ("content", None), ("author_type", "ROBOT"), ("created_at", "yesterday"), ("delegation", {})],
)
def test_wrong_stored_data_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=f"wrong '{field}'"):
        Message.from_dict({**STORED_MESSAGE, field: value})
    with pytest.raises(ValueError, match=f"no '{field}'"):
        Message.from_dict({name: value for name, value in STORED_MESSAGE.items() if name != field})


@pytest.mark.parametrize("name", [name for name in laichat_client.__all__ if name.endswith("Error")])
def test_errors_derive_from_chat_error_and_pickle(name):
    kind = getattr(laichat_client, name)
    error = kind("why", "DATA_LOSS", "advice") if issubclass(kind, RpcError) else kind("why")
    error.idempotency_key = "key"
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, ChatError)
    assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))


def test_a_servers_words_cannot_steer_a_terminal_or_forge_a_log_line():
    assert str(RpcError("a\x1b[2J\nb", "INTERNAL")) == "INTERNAL: a\\x1b[2J\\nb"


def test_a_subclass_keeps_the_fields_and_stores_none_of_its_own():
    class Mine(Message):
        @property
        def shouted(self):
            return self.content.upper()

    mine = Mine.from_dict(STORED_MESSAGE)
    assert (mine.shouted, mine.to_dict()) == ("ПРОВЕРЬ ДИСК\n", STORED_MESSAGE)


def test_age_is_never_negative_and_name_is_never_empty():
    assert Message.from_dict(STORED_MESSAGE).age > 365 * 86400
    assert Message.from_dict({**STORED_MESSAGE, "created_at": "2999-01-01T00:00:00Z"}).age == 0
    assert Message.from_dict(STORED_SPARSE_MESSAGE).age == 0
    nameless = {**STORED_PARTICIPANT, "author_id": STORED_MESSAGE["author_id"], "display_name": ""}
    stored = [STORED_PARTICIPANT, nameless, {**nameless, "agent_id": ""}]
    assert [Participant.from_dict(data).name for data in stored] == ["Mira", "coordinator", "c3a1d7be"]


PICKLED_BY_0_1_0 = """
eNqdVd9v20QcX5qsaZONRpQJEBOKEJOGkCPbsZOmb6ENo2qbVW22N2TOvnPvVMdnzueOPCB1SB0DncTDjjck/gWEQEI88Dekz/wzfO2kPzbQVGFZkXP3/d59
7/PjeyeVH/9evFE8n+v7asnPWCRZnGpVPSQSSSn0C63uRIgFFEkviBiJZWvMMYnymF2SpuiQ5DHLoeBjD7NA6md6X38Nqy0wrNWHpt8JO4FFjA42A8NBbtvo
IadtWIEduqFJusiytFpKyZcZiQOiv6+WinqaaknyhAVesUoXW6EZuLZhI9OHVUxirCG3a7TDTpjP9HzbhiJQJikXs5SgjSzc9YnhusQxnMDyDd/EttEhPbQW
ONgl7bZW9XmKnCREq5v9B4PhSKvFlGcCiqGrqhrwWMKptXpn+vPZyfSv6a/T389OzlRz+tv0j7On0z9rWq0KkkQTT3JvPINkVoJLbAyHNY2eFXQNJ+xgA7X9
NaMbmMTCdthGjqPViuBc/p/E+mxXTBJJ9XZJ1QJBkCTYQ1Bt0zZtQNkyLGdk2+tWe902W5bddtzOx6a5bppa1YBGcogk43FBWEMiAbR7V1EMHX+NdAA2E/A0
HNINjR62XEDf9jtBF68R19WqcsRiiK5vDR8PDkZbD/qjgc6yUxACLdNFWp1LgtavqQd6+0IG9I1rsk8b1+Scvrm9TN9S9UfDg73BxtanW4NNTe+8hl769pC+
e01S6HvbJXp3SN8fnh+/om6OciGDS64CUQKOKmmUHWpV5gm46RZmaRKhiRejMUix/BAG6V3VtHpd0zAteEcFb/C2zOKZ83i5UX0PCckCliDQ69XtGqqE4Nx0
lfZUZZcJBOZFEUMpSWFeLYgMLDj9CQ58Mv1Fp6oieAQ11Dc4F5jFSHIBFfmMQ5n7PJMkbT7h4qgFISm0iSz1JPkqP5CfpZPcVMcItORRlFIYRL4F5lzkccRi
op+rWxFKpZcSEudKHaqVRPCQRcQ7JiLNxbhdVo1EkDRvCJeDFbUEBollIcx6cKW0HKb/kvtLMKlaluDX2cOaxVsvwVpRtT2eyn2SZlGO6UdPC6tU53bV9B7Y
KEsiFuRL6+eZDymNXTL2oWzKkg2K4qJDzhOXz5saMA4SOIWegzCGTPBvVZAxP86/F4plapuX/jxfgDYLKj94xWtFeL/w7SjvZC/09vK8/tvzLn0wa2kwU8pn
/tXViRBc5Dr8DMU4ImKQ/89b+2KIgBysTwsx0S/ovdSnE9V4FAPNLEJ+RC5iK5g/ieeRgBKGS4TBVUG/UZUAbg2du67/uL+10/9kZwAi9BA+ZlAV4CImzQgw
BKGtMEzGCYeuG0y8IwKCKue/Wb7r0n4SXOxW5vi8rPv0Gf2BfquWN/ujvrfz8OBA0+/UDUgirX8Ab4d5FA==
"""
PICKLED_BY_0_2_0 = """
eNrNVU9vG0UUr2M3duyWWKQVIKrKQhxaoY121147zs0kpkRJ3Chxe0PL7M5sZpT1zjI7m+IDUnoIitBcUKeIA4KvgBBIiAOfwflGvF07TVpVkeHEam3ZM29m
3vz+vHdSerlXuZE/X+gHquKlLJQsSrQqHxKJpBT6hVZ3Q8R8iqTrh4xEcnXEMQmzmF2SJOiQZDFLgeAjFzNf6m/1vv4GdltgWKuPTa8dtH2LGG1s+kYLOU2j
i1pNw/LtwAlM0kGWpVUlIV+lJPKJ/q5cyPNpqIrkMfPdfJcOtgLTd2zDRqYHu5jEWENOx2gG7SCb6Xq2DUmgVFIupkv8JrJwxyOG45CW0fItz/BMbBtt0kVr
fgs7pNnUqjZbIscx0epm71F/MNRqMeGpgGToiir7PJJwa63en/xyfjL5e/Lb5I/zk3PVmPw++fP8+eSvqlYrgsTh2JXcHU0hmabgEBvDZU2ja/kdoxW0sYGa
3prR8U1iYTtoolZLq2XBufwvC2vTUzGJJdXbBVX1BUGSYBdBtg3btAFly7BaQ9tet5rrtrlq2c2W0/7ENNdNU6sq0EgOkWQ8ygmrSySAdvcqikHLWyNtgM0E
PI0W6QRGF1sOoG97bb+D14jjaFU6YhFE17YGT/sHw61HvWFfp+kpCIEW6SItzyRBa3Pqgd5+JQP6zpzs0/qcnNN3t5foHVV7MjjY629sfbbV39T07jX00vcG
9IM5SaEfbhfovQG9P7i4fkndHGZCBpdcBaIAHJWSMD3UqshjcNMtzJI4RGM3QiOQYvExDNJ7qmF1O6ZhWvAOc97gXTXzZ8bj5UG1PSQk81mMQK9Xj6urAoJ7
0xXaVaVdJhCYF4UMJSSBebUgUrDg5Ce48MnkV52okuAh5FDb4FxgFiHJBWTkMQ5p7vNUkqTxjIujVQhJoEykiSvJ19mFvDQZZ6Y6RqAll6KEwiDyLDDnIo9C
FhF9pm6FKJFuQkiUKXWglmPBAxYS95iIJBPjdlHVY0GSrCBcDpZUBQwSyVyYNf9KahlMb5P7azCpahrj6+xhTeOt12AtqeoeT+Q+SdIww/Th89wq5Zld/5/6
Bp7vwOd6Tc8r6H+n/DnqDr2fQdWYs7bQj95WVqB2pXHI/IxPfZZ6wFN9l4w80Apl8QZFUd6WZmwtXXQSsBn47hQKPcIYVkLRLAsy4sfZ74V8m+rmZVG82ACS
zfzzZiZ5eC8vlsOsfbzQ20sz0dyetcaDaR+BmUKe9putlAjBRWb+z1GEQyL62f+sny4GCByB9WmuLPol5YlHz1T9SQTeYiHyQvIqtoT5s2gWCdLE0LkZ9Gf6
vSr50Kp1Vup6T3tbO71Pd/rgfBfhYwZZAS5i3AgBQ3D3MsNkFHNodf7YPSLg4mL2nWanVvZj/9VpRY4v0npAX9Kf6Q9qabM37Lk7jw8ONP1R3YBFZPUf29Hp
ZQ==
"""


@pytest.mark.parametrize("pickled", [PICKLED_BY_0_1_0, PICKLED_BY_0_2_0], ids=["0.1.0", "0.2.0"])
def test_pickles_that_earlier_releases_wrote_open_whole(pickled):
    *values, handler_error, outage, odd = pickle.loads(zlib.decompress(base64.b64decode(pickled)))
    message = Message.from_dict(STORED_MESSAGE)
    results = [PostResult(message, True), MembershipChange(("t",), 1, 2), Delegation("a", "INVESTIGATE")]
    assert values == [*(model.from_dict(data) for model, data in STORED), *results, AuthorType(9), MessageSource.WEB]
    assert (type(handler_error), str(handler_error), handler_error.message) == (HandlerError, "failed", message)
    assert (type(outage), str(outage), outage.idempotency_key) == (
        UnavailableError,
        "try later (UNAVAILABLE: down)",
        "key",
    )
    assert (type(odd), odd.code, odd.details) == (RpcError, "DATA_LOSS", "odd")


def test_the_type_hints_of_models_errors_and_tokens_can_be_resolved():
    """Frameworks do this when they make a tool or a schema."""
    exported = [getattr(laichat_client, name) for name in laichat_client.__all__]
    classes = [one for one in exported if isinstance(one, type) and issubclass(one, ChatError)]
    classes += [Delegation, MembershipChange, Message, Participant, PostResult, Topic]
    classes += [laichat_client.FileToken, laichat_client.StaticToken]
    resolved = set()
    for kind in classes:
        typing.get_type_hints(kind)
        for name, member in inspect.getmembers(kind):
            function = member.fget if isinstance(member, property) else member
            is_public = not name.startswith("_") or name in ("__init__", "__call__")
            if is_public and (inspect.isfunction(function) or inspect.ismethod(function)):
                assert "return" in typing.get_type_hints(function), (kind, name)
                resolved.add(f"{kind.__name__}.{name}")
    assert {"Message.created_at", "Topic.from_dict", "RpcError.__init__", "FileToken.__init__"} <= resolved

"""Write laichat_client/_proto from protos/chat.proto; with --check, only report what is stale.

protoc's own Python output is of no use to a library: it registers ``chat.proto`` in the process-wide
pool, where another library's file of that name collides, and it refuses older protobuf runtimes. So
protoc gives a descriptor set and the type stubs, and the classes are made in a private pool.

Two messages also get a "Raw" twin. It is the same on the wire, but leaves the chat messages inside
it as bytes, so that they can be decoded one by one.
"""

import argparse
import sys
import tempfile
from importlib import resources
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
HEADER = "# Generated from protos/chat.proto by `make protos`. Do not edit.\n"

MESSAGES = """\
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_pool = DescriptorPool()
{files}
DESCRIPTOR = _pool.FindFileByName("chat.proto")

{classes}
"""

METHODS = """\
from typing import Generic, TypeVar

from google.protobuf.message import Message

from . import chat_pb2 as pb

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)
SERVICE = "{service}"


class Method(Generic[Request, Response]):
    def __init__(self, name: str, request: type[Request], response: type[Response]) -> None:
        self.name = name
        self.path = f"/{{SERVICE}}/{{name}}"
        self.request = request
        self.response = response


{methods}
RawHistory = Method("History", pb.HistoryRequest, pb.RawHistoryResponse)

ALL = ({names})
"""

RAW_STUBS = """
class RawHistoryResponse(_message.Message):
    messages: _containers.RepeatedScalarFieldContainer[bytes]
    has_more: bool
    def __init__(self, messages: _Optional[_Iterable[bytes]] = ..., has_more: bool = ...) -> None: ...

class RawDeliveryMessage(_message.Message):
    message: bytes
    replay: bool
    def __init__(self, message: bytes = ..., replay: bool = ...) -> None: ...
"""


def add_raw_twins(chat: FileDescriptorProto) -> None:
    for original in [m for m in chat.message_type if m.name in ("HistoryResponse", "DeliveryMessage")]:
        twin = chat.message_type.add()
        twin.CopyFrom(original)
        twin.name = f"Raw{original.name}"
        (field,) = (field for field in twin.field if field.type_name == ".chat.Message")
        field.type = FieldDescriptorProto.TYPE_BYTES
        field.ClearField("type_name")


def generate(protos: Path) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        includes = [f"-I{protos}", f"-I{resources.files('grpc_tools') / '_proto'}"]
        outputs = [f"--descriptor_set_out={scratch}/set", "--include_imports", f"--pyi_out={scratch}"]
        if protoc.main(["protoc", *includes, *outputs, "chat.proto"]):
            sys.exit("protoc failed")
        files = FileDescriptorSet.FromString(Path(scratch, "set").read_bytes()).file
        stubs = Path(scratch, "chat_pb2.pyi").read_text()
    chat = files[-1]
    add_raw_twins(chat)
    (service,) = chat.service
    messages = MESSAGES.format(
        files="\n".join(f"_pool.AddSerializedFile({file.SerializeToString()!r})" for file in files),
        classes="\n".join(
            f'{m.name} = GetMessageClass(DESCRIPTOR.message_types_by_name["{m.name}"])' for m in chat.message_type
        ),
    )
    methods = METHODS.format(
        service=f"{chat.package}.{service.name}",
        methods="\n".join(
            f'{m.name} = Method("{m.name}", pb.{m.input_type.split(".")[-1]}, pb.{m.output_type.split(".")[-1]})'
            for m in service.method
        ),
        names=", ".join(m.name for m in service.method),
    )
    sources = {"__init__.py": "", "chat_pb2.py": messages, "chat_pb2.pyi": stubs + RAW_STUBS, "rpc.py": methods}
    return {name: HEADER + source for name, source in sources.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--protos", type=Path, default=ROOT / "protos")
    arguments = parser.parse_args()
    for name, source in generate(arguments.protos).items():
        path = ROOT / "laichat_client" / "_proto" / name
        if not arguments.check:
            path.write_text(source)
        elif not path.exists() or path.read_text() != source:
            sys.exit(f"{path.relative_to(ROOT)} is stale: run `make protos`")


if __name__ == "__main__":
    main()

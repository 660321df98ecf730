# Generated from protos/chat.proto by `make protos`. Do not edit.
from typing import Generic, TypeVar

from google.protobuf.message import Message

from . import chat_pb2 as pb

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)
SERVICE = "chat.ChatService"


class Method(Generic[Request, Response]):
    def __init__(self, name: str, request: type[Request], response: type[Response]) -> None:
        self.name = name
        self.path = f"/{SERVICE}/{name}"
        self.request = request
        self.response = response


ListTopics = Method("ListTopics", pb.ListTopicsRequest, pb.ListTopicsResponse)
GetTopic = Method("GetTopic", pb.GetTopicRequest, pb.Topic)
CreateTopic = Method("CreateTopic", pb.CreateTopicRequest, pb.Topic)
UpdateTopic = Method("UpdateTopic", pb.UpdateTopicRequest, pb.Topic)
PostMessage = Method("PostMessage", pb.PostMessageRequest, pb.PostMessageResponse)
AgentPostMessage = Method("AgentPostMessage", pb.AgentPostMessageRequest, pb.PostMessageResponse)
GetMessage = Method("GetMessage", pb.GetMessageRequest, pb.Message)
History = Method("History", pb.HistoryRequest, pb.HistoryResponse)
Subscribe = Method("Subscribe", pb.SubscribeRequest, pb.DeliveryMessage)
Acknowledge = Method("Acknowledge", pb.AcknowledgeRequest, pb.AcknowledgeResponse)
GetParticipant = Method("GetParticipant", pb.GetParticipantRequest, pb.Participant)
BatchGetParticipants = Method("BatchGetParticipants", pb.BatchGetParticipantsRequest, pb.BatchGetParticipantsResponse)
ListTopicParticipants = Method("ListTopicParticipants", pb.ListTopicParticipantsRequest, pb.ListTopicParticipantsResponse)
GetMyParticipant = Method("GetMyParticipant", pb.GetMyParticipantRequest, pb.Participant)
RegisterSelfProfile = Method("RegisterSelfProfile", pb.RegisterSelfProfileRequest, pb.Participant)
SyncMyTopicMemberships = Method("SyncMyTopicMemberships", pb.SyncMyTopicMembershipsRequest, pb.SyncMyTopicMembershipsResponse)
UploadSelfAvatar = Method("UploadSelfAvatar", pb.UploadSelfAvatarRequest, pb.Participant)
DeleteSelfAvatar = Method("DeleteSelfAvatar", pb.DeleteSelfAvatarRequest, pb.Participant)
RawHistory = Method("History", pb.HistoryRequest, pb.RawHistoryResponse)

ALL = (ListTopics, GetTopic, CreateTopic, UpdateTopic, PostMessage, AgentPostMessage, GetMessage, History, Subscribe, Acknowledge, GetParticipant, BatchGetParticipants, ListTopicParticipants, GetMyParticipant, RegisterSelfProfile, SyncMyTopicMemberships, UploadSelfAvatar, DeleteSelfAvatar)

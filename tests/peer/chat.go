package main

// Topics, messages, subscriptions and cursors, as protos/chat.proto describes them.

import (
	"context"
	"crypto/rand"
	"fmt"
	"sort"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
	pb "peer/chat"
)

const (
	defaultPage   = 50
	maxPage       = 200
	maxReplyDepth = 20
)

type pair struct{ who, what string }

type topic struct {
	info     *pb.Topic
	messages []*pb.Message
	grew     chan struct{} // closed and replaced whenever messages are appended
}

// after is the index of the first message whose sequence exceeds the given one.
func (t *topic) after(sequence int64) int {
	return sort.Search(len(t.messages), func(i int) bool { return t.messages[i].Sequence > sequence })
}

func (t *topic) wake() {
	close(t.grew)
	t.grew = make(chan struct{})
}

type subscription struct {
	id, from  string
	delivered int64
	end       chan error
}

func (s *subscription) stop(err error) {
	select {
	case s.end <- err:
	default:
	}
}

type service struct {
	pb.UnimplementedChatServiceServer
	sync.Mutex
	sequence     int64
	topics       []*topic
	topicsByID   map[string]*topic
	byID         map[string]*pb.Message
	byKey        map[pair]*pb.Message
	cursors      map[pair]int64
	active       map[pair]*subscription
	participants map[string]*pb.Participant
	memberships  map[string]map[string]bool
}

func newService() *service {
	return &service{
		topicsByID: map[string]*topic{}, byID: map[string]*pb.Message{}, byKey: map[pair]*pb.Message{},
		cursors: map[pair]int64{}, active: map[pair]*subscription{},
		participants: map[string]*pb.Participant{}, memberships: map[string]map[string]bool{},
	}
}

func asUUID(b []byte) string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:16])
}

func newID() string {
	b := make([]byte, 16)
	rand.Read(b)
	return asUUID(b)
}

func invalid(why string) error { return status.Error(codes.InvalidArgument, why) }

func (s *service) topic(id string) (*topic, error) {
	if len(id) != 36 || strings.Count(id, "-") != 4 {
		return nil, invalid("topic id must be a UUID")
	}
	if t := s.topicsByID[strings.ToLower(id)]; t != nil {
		return t, nil
	}
	return nil, status.Error(codes.NotFound, "topic not found")
}

func (s *service) addTopic(slug string) *pb.Topic {
	info := &pb.Topic{Id: newID(), Slug: slug, DisplayName: strings.Title(slug), CreatedAt: timestamppb.Now()}
	t := &topic{info: info, grew: make(chan struct{})}
	s.topics, s.topicsByID[info.Id] = append(s.topics, t), t
	return info
}

func (s *service) store(t *topic, m *pb.Message) {
	s.sequence++
	m.Id, m.Sequence, m.TopicId, m.CreatedAt = newID(), s.sequence, t.info.Id, timestamppb.Now()
	if m.RootMessageId == "" {
		m.RootMessageId = m.Id
	}
	t.messages = append(t.messages, m)
	s.byID[m.Id] = m
}

func (s *service) ListTopics(context.Context, *pb.ListTopicsRequest) (*pb.ListTopicsResponse, error) {
	out := &pb.ListTopicsResponse{}
	for _, t := range s.topics {
		out.Topics = append(out.Topics, t.info)
	}
	return out, nil
}

func (s *service) GetTopic(_ context.Context, r *pb.GetTopicRequest) (*pb.Topic, error) {
	if r.GetSlug() == "" {
		t, err := s.topic(r.GetId())
		if err != nil {
			return nil, err
		}
		return t.info, nil
	}
	if *strictSlugs && r.GetSlug() != strings.ToLower(r.GetSlug()) {
		return nil, invalid("invalid slug")
	}
	for _, t := range s.topics {
		if t.info.Slug == r.GetSlug() {
			return t.info, nil
		}
	}
	return nil, status.Error(codes.NotFound, "topic not found")
}

func checkLength(content string) error {
	tooManyCharacters := *contentMax > 0 && utf8.RuneCountInString(content) > *contentMax
	tooManyBytes := *contentMaxBytes > 0 && len(content) > *contentMaxBytes
	if !tooManyCharacters && !tooManyBytes {
		return nil
	}
	if *vague {
		return invalid("invalid request")
	}
	return invalid("content too long")
}

func (s *service) AgentPostMessage(ctx context.Context, r *pb.AgentPostMessageRequest) (*pb.PostMessageResponse, error) {
	t, err := s.topic(r.TopicId)
	if err != nil {
		return nil, err
	}
	if r.IdempotencyKey == "" || strings.TrimSpace(r.Content) == "" {
		return nil, invalid("content and idempotency_key are required")
	}
	if *trim {
		r.Content = strings.TrimSpace(r.Content)
	}
	key := pair{agent(ctx), r.IdempotencyKey}
	if err := checkLength(r.Content); err != nil && !(*keyFirst && s.byKey[key] != nil) {
		return nil, err
	}
	if m := s.byKey[key]; m != nil {
		if *conflictCode != 0 && m.Content != r.Content {
			return nil, status.Error(codes.Code(*conflictCode), "idempotency key was used with other content")
		}
		return &pb.PostMessageResponse{Message: m, Duplicated: true}, nil
	}
	m := &pb.Message{
		AuthorId: s.self(ctx).AuthorId, AuthorType: pb.AuthorType_AUTHOR_TYPE_AGENT,
		Source: pb.MessageSource_MESSAGE_SOURCE_AGENT, Content: r.Content,
		ReplyToMessageId: r.ReplyToMessageId, Delegation: r.Delegation,
	}
	if r.ReplyToMessageId != nil {
		parent := s.byID[*r.ReplyToMessageId]
		if parent == nil || parent.TopicId != t.info.Id {
			return nil, status.Error(codes.NotFound, "parent message not found")
		}
		if parent.ReplyDepth >= maxReplyDepth {
			return nil, status.Error(codes.FailedPrecondition, "reply chain too deep")
		}
		m.RootMessageId, m.ReplyDepth = parent.RootMessageId, parent.ReplyDepth+1
	}
	if d := r.Delegation; d != nil {
		if d.Kind != "INVESTIGATE" || s.participants[d.TargetAuthorId].GetAuthorType() != pb.AuthorType_AUTHOR_TYPE_AGENT {
			return nil, invalid("delegation needs kind INVESTIGATE and an existing agent")
		}
	}
	s.store(t, m)
	s.byKey[key] = m
	t.wake()
	return &pb.PostMessageResponse{Message: m}, nil
}

func (s *service) GetMessage(_ context.Context, r *pb.GetMessageRequest) (*pb.Message, error) {
	if m := s.byID[r.MessageId]; m != nil {
		return m, nil
	}
	return nil, status.Error(codes.NotFound, "message not found")
}

// History reads zero as "not set" for both bounds, as proto3 scalars force a server to.
func (s *service) History(_ context.Context, r *pb.HistoryRequest) (*pb.HistoryResponse, error) {
	t, err := s.topic(r.TopicId)
	if err != nil {
		return nil, err
	}
	if r.BeforeSequence < 0 || r.AfterSequence < 0 || r.BeforeSequence > 0 && r.AfterSequence > 0 {
		return nil, invalid("set at most one positive bound")
	}
	limit := int(r.Limit)
	if limit <= 0 {
		limit = defaultPage
	} else if limit > maxPage {
		limit = maxPage
	}
	i, step := len(t.messages)-1, -1
	if r.AfterSequence > 0 {
		i, step = t.after(r.AfterSequence), 1
	} else if r.BeforeSequence > 0 {
		i = t.after(r.BeforeSequence-1) - 1
	}
	out := &pb.HistoryResponse{}
	for ; i >= 0 && i < len(t.messages) && len(out.Messages) < limit; i += step {
		out.Messages = append(out.Messages, t.messages[i])
	}
	out.HasMore = i >= 0 && i < len(t.messages)
	return out, nil
}

func (s *service) Subscribe(r *pb.SubscribeRequest, stream pb.ChatService_SubscribeServer) error {
	s.Lock()
	t, err := s.topic(r.TopicId)
	if err != nil {
		s.Unlock()
		return err
	}
	key := pair{agent(stream.Context()), t.info.Id}
	if old := s.active[key]; old != nil {
		abort := func() { old.stop(status.Error(codes.Aborted, "subscription replaced")) }
		if *abortLag > 0 {
			time.AfterFunc(*abortLag, abort)
		} else {
			abort()
		}
	}
	sub := &subscription{id: newID(), from: remote(stream.Context()), end: make(chan error, 1)}
	s.active[key] = sub
	cursor, known := s.cursors[key]
	if n := len(t.messages); !known && n > 0 {
		cursor = t.messages[n-1].Sequence
	}
	if !*lazyCursor {
		s.cursors[key] = cursor
	}
	next, backlog := t.after(cursor), len(t.messages)
	s.Unlock()
	defer func() {
		s.Lock()
		if s.active[key] == sub {
			delete(s.active, key)
		}
		s.Unlock()
	}()

	if err := stream.Send(&pb.DeliveryMessage{Ready: true, SubscriptionId: sub.id}); err != nil {
		return err
	}
	time.Sleep(*slowStart)
	now := make(chan struct{})
	close(now)
	for {
		var m *pb.Message
		s.Lock()
		wait := t.grew
		if next < len(t.messages) {
			m, wait = t.messages[next], now
			sub.delivered = m.Sequence
		}
		s.Unlock()
		if m != nil {
			if err := stream.Send(&pb.DeliveryMessage{Message: m, Replay: next < backlog, SubscriptionId: sub.id}); err != nil {
				return err
			}
			next++
		}
		select {
		case err := <-sub.end:
			return err
		case <-stream.Context().Done():
			return stream.Context().Err()
		case <-wait:
		}
	}
}

func (s *service) Acknowledge(ctx context.Context, r *pb.AcknowledgeRequest) (*pb.AcknowledgeResponse, error) {
	t, err := s.topic(r.TopicId)
	if err != nil {
		return nil, err
	}
	key := pair{agent(ctx), t.info.Id}
	sub := s.active[key]
	if sub == nil || sub.id != r.SubscriptionId || *stickyAcks && sub.from != remote(ctx) {
		return nil, status.Error(codes.Code(*staleCode), "stale subscription id")
	}
	if r.LastAckSequence <= 0 || r.LastAckSequence > sub.delivered {
		return nil, invalid("sequence was not delivered by this subscription")
	}
	if r.LastAckSequence > s.cursors[key] {
		s.cursors[key] = r.LastAckSequence
	}
	return &pb.AcknowledgeResponse{LastAckSequence: s.cursors[key]}, nil
}

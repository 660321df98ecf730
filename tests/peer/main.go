// Command peer serves protos/chat.proto from memory on loopback with grpc-go's default transport settings.
// It prints its address, obeys one JSON command a line on standard input, and exits when that closes.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"log"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	pb "peer/chat"
)

var (
	port      = flag.String("port", "0", "loopback port")
	certFile  = flag.String("cert", "", "serve TLS with this PEM certificate")
	keyFile   = flag.String("key", "", "the certificate's PEM key")
	clientCA  = flag.String("client-ca", "", "require client certificates signed by this PEM CA")
	maxAge    = flag.Duration("max-age", 0, "send GOAWAY to connections of this age")
	grace     = flag.Duration("grace", time.Second, "close a connection this long after its GOAWAY; 0 is never")
	abortLag  = flag.Duration("abort-lag", 0, "tell a replaced stream this much later, as a second replica would")
	slowStart = flag.Duration("slow-start", 0, "pause between the ready marker and the first delivery")
	staleCode = flag.Int("stale-code", int(codes.FailedPrecondition), "status code for an ACK with a stale subscription id")

	contentMax   = flag.Int("content-max", 0, "refuse a post of more characters than this")
	conflictCode = flag.Int("conflict-code", 0, "status code for a known idempotency key with other content")
	unregistered = flag.Bool("unregistered", false, "GetMyParticipant is NOT_FOUND until the agent has a profile")
	lazyCursor   = flag.Bool("lazy-cursor", false, "store no cursor before the first ACK")
	stickyAcks   = flag.Bool("sticky-acks", false, "an ACK is stale unless it comes on its stream's connection")
	strictSlugs  = flag.Bool("strict-slugs", false, "a slug with a capital letter is INVALID_ARGUMENT")

	contentMaxBytes = flag.Int("content-max-bytes", 0, "refuse a post of more UTF-8 bytes than this")
	trim            = flag.Bool("trim", false, "store content without the white space around it")
	vague           = flag.Bool("vague", false, "refuse a long post without saying why")
	keyFirst        = flag.Bool("key-first", false, "look up the idempotency key before checking the length")
	nameless        = flag.Bool("nameless", false, "a profile has no agent_id and no name until one is registered")
	noParticipants  = flag.Bool("no-participants", false, "the participant RPCs are UNIMPLEMENTED")
)

type command struct {
	Do, Slug, Topic, Agent, Author, Method, Details, Token, Content string
	Count, Size, Gap, Code, AuthorType                              int
	Sequence                                                        int64
	Seconds, Age                                                    float64
	AfterCommit                                                     bool
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func transportOptions() (options []grpc.ServerOption) {
	if *replayMethod != "" {
		options = append(options, grpc.UnknownServiceHandler(replay))
	}
	if *maxAge > 0 {
		options = append(options, grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: *maxAge, MaxConnectionAgeGrace: *grace}))
	}
	if *certFile != "" {
		cert, err := tls.LoadX509KeyPair(*certFile, *keyFile)
		must(err)
		config := &tls.Config{Certificates: []tls.Certificate{cert}}
		if *clientCA != "" {
			pem, err := os.ReadFile(*clientCA)
			must(err)
			config.ClientCAs, config.ClientAuth = x509.NewCertPool(), tls.RequireAndVerifyClientCert
			config.ClientCAs.AppendCertsFromPEM(pem)
		}
		options = append(options, grpc.Creds(credentials.NewTLS(config)))
	}
	return
}

// say appends c.Count human messages, with c.Gap unused sequence numbers before each.
// They answer the message with c.Sequence, if that is set, and were written c.Age seconds ago.
func (s *service) say(c command) []int64 {
	t, err := s.topic(c.Topic)
	must(err)
	id, content := authorID(c.Author), c.Content
	if content == "" {
		content = strings.Repeat("x", c.Size)
	}
	if s.participants[id] == nil {
		s.participants[id] = &pb.Participant{AuthorId: id, AuthorType: pb.AuthorType_AUTHOR_TYPE_HUMAN, DisplayName: c.Author}
	}
	sequences := make([]int64, c.Count)
	for i := range sequences {
		s.sequence += int64(c.Gap)
		m := &pb.Message{AuthorId: id, AuthorType: pb.AuthorType(c.AuthorType), Source: pb.MessageSource_MESSAGE_SOURCE_WEB, Content: content}
		if c.Sequence > 0 {
			parent := t.messages[t.after(c.Sequence-1)]
			m.ReplyToMessageId, m.RootMessageId, m.ReplyDepth = &parent.Id, parent.RootMessageId, parent.ReplyDepth+1
		}
		s.store(t, m)
		m.CreatedAt.Seconds -= int64(c.Age)
		sequences[i] = s.sequence
	}
	t.wake()
	return sequences
}

// restore forgets all that came after the sequence, as a database restored from a backup does.
func (s *service) restore(sequence int64) {
	s.sequence = sequence
	for _, t := range s.topics {
		kept := t.after(sequence)
		for _, m := range t.messages[kept:] {
			delete(s.byID, m.Id)
		}
		t.messages = t.messages[:kept:kept]
	}
	for key, m := range s.byKey {
		if m.Sequence > sequence {
			delete(s.byKey, key)
		}
	}
	for key, cursor := range s.cursors {
		if cursor > sequence {
			s.cursors[key] = sequence
		}
	}
}

func obey(c command, s *service, g *gate, n *network) interface{} {
	s.Lock()
	defer s.Unlock()
	g.Lock()
	defer g.Unlock()
	pause := time.Duration(c.Seconds * float64(time.Second))
	switch c.Do {
	case "topic":
		return s.addTopic(c.Slug).Id
	case "say":
		return s.say(c)
	case "drip":
		go func(count int) {
			for c.Count = 1; count > 0; count-- {
				time.Sleep(pause)
				s.Lock()
				s.say(c)
				s.Unlock()
			}
		}(c.Count)
	case "cursor":
		return s.cursors[pair{c.Agent, c.Topic}]
	case "rewind":
		s.cursors[pair{c.Agent, c.Topic}] = 0
	case "restore":
		s.restore(c.Sequence)
	case "size":
		t, err := s.topic(c.Topic)
		must(err)
		return len(t.messages)
	case "streams":
		return len(s.active)
	case "calls":
		return g.calls[c.Method]
	case "connections":
		n.Lock()
		defer n.Unlock()
		return n.accepted
	case "fail":
		g.faults[c.Method] = &fault{status.Error(codes.Code(c.Code), c.Details), c.Count, c.AfterCommit}
	case "database":
		g.database = status.Error(codes.Code(c.Code), "internal error")
	case "delay":
		g.delays[c.Method] = pause
	case "revoke":
		g.revoked[c.Token] = true
	case "end_streams":
		for _, sub := range s.active {
			sub.stop(status.Error(codes.Code(c.Code), c.Details))
		}
	case "reset":
		n.cut(false)
	case "up":
		n.Lock()
		n.down = false
		n.Unlock()
	case "down":
		n.cut(true)
	case "freeze":
		n.freeze()
	default:
		log.Fatalf("unknown command %q", c.Do)
	}
	return nil
}

func main() {
	flag.Parse()
	listener, err := net.Listen("tcp", "127.0.0.1:"+*port)
	must(err)
	s, n := newService(), &network{Listener: listener}
	g := &gate{service: s, calls: map[string]int{}, faults: map[string]*fault{}, delays: map[string]time.Duration{}, revoked: map[string]bool{}}
	server := grpc.NewServer(append(transportOptions(), grpc.UnaryInterceptor(g.unary), grpc.StreamInterceptor(g.stream))...)
	pb.RegisterChatServiceServer(server, s)
	go server.Serve(n)

	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	out.Encode(listener.Addr().String())
	for {
		var c command
		if in.Decode(&c) != nil {
			return
		}
		out.Encode(obey(c, s, g, n))
	}
}

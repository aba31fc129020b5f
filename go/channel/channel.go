// Package channel gives attested channels to a program in a tcx container.
//
// The VM's agent holds the key and does the mutual TLS. It hands over a plain connection, which is reset
// if the channel is cut off, and says who is at the other end.
package channel

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
)

// Socket is where the agent listens, unless TCX_CHANNELS names another path.
const Socket = "/run/tcx/channels.sock"

const maxMessage = 256 << 10

// Peer is a VM that has been verified. It is also the remote address of a channel.
type Peer struct {
	ID          string // The SPIFFE-style identity in its certificate.
	Owner       string
	Names       []string
	Grant       string
	Images      []string
	Host        string
	Mode        string
	Certificate string // In PEM.
}

func (p *Peer) Network() string { return "tcx" }
func (p *Peer) String() string  { return p.ID }

// Error is a refusal, by the agent or by the peer's.
type Error struct {
	Code    string // Such as "not-found" or "not-granted".
	Message string
}

func (e *Error) Error() string { return fmt.Sprintf("%s [%s]", e.Message, e.Code) }

// Conn is a channel.
type Conn struct {
	*net.TCPConn
	Peer *Peer
}

// RemoteAddr returns the *Peer.
func (c *Conn) RemoteAddr() net.Addr { return c.Peer }

// ListenConfig holds the options of Listen.
type ListenConfig struct {
	// Who may connect: NAME, *, grant:ID or image:ID, after OWNER/ if it is another's.
	// If it is empty, any of this owner's VMs.
	Allow []string
	// The VM's TCP port, or zero for any.
	Port uint16
	// IP:PORT, where other VMs reach that port, if not at the container's own addresses.
	Address string
}

// Listen takes channels under one of the grant's names, which is registered until Close. Each is a *Conn.
func Listen(name string, allow ...string) (net.Listener, error) {
	return ListenConfig{Allow: allow}.Listen(context.Background(), name)
}

// Listen is the function of that name, with these options.
func (c ListenConfig) Listen(ctx context.Context, name string) (net.Listener, error) {
	agent, _, err := call(ctx, request{Op: "listen", Name: name, Allow: c.Allow, Port: c.Port, Address: c.Address})
	if err != nil {
		return nil, err
	}
	return &listener{agent: agent, name: address(name)}, nil
}

// Dial connects to NAME of this owner, or to OWNER/NAME, and returns a *Conn. If any are expected, such as
// grant:ID, the VM must be among them too.
func Dial(name string, expected ...string) (net.Conn, error) {
	return DialContext(context.Background(), name, expected...)
}

// DialContext is Dial, until ctx ends.
func DialContext(ctx context.Context, name string, expected ...string) (net.Conn, error) {
	agent, got, err := call(ctx, request{Op: "dial", Name: name, Expect: expected})
	if err != nil {
		return nil, err
	}
	agent.Close()
	return got.conn()
}

// Lookup returns the VMs that listen under a name.
func Lookup(ctx context.Context, name string) ([]*Peer, error) {
	agent, got, err := call(ctx, request{Op: "lookup", Name: name})
	if err != nil {
		return nil, err
	}
	agent.Close()
	var peers []*Peer
	for _, holder := range got.Holders {
		peers = append(peers, holder.Peer)
	}
	return peers, nil
}

type address string

func (a address) Network() string { return "tcx" }
func (a address) String() string  { return string(a) }

type listener struct {
	agent *net.UnixConn
	name  address
}

func (l *listener) Accept() (net.Conn, error) {
	got, err := receive(l.agent)
	if err != nil {
		return nil, err
	}
	return got.conn()
}

func (l *listener) Close() error   { return l.agent.Close() }
func (l *listener) Addr() net.Addr { return l.name }

type request struct {
	Version int      `json:"version"`
	Op      string   `json:"op"`
	Name    string   `json:"name"`
	Allow   []string `json:"allow,omitempty"`
	Expect  []string `json:"expect,omitempty"`
	Port    uint16   `json:"port,omitempty"`
	Address string   `json:"address,omitempty"`
}

type answer struct {
	Error   *Error
	Peer    *Peer
	Holders []struct{ Peer *Peer }
	file    *os.File
}

func (a *answer) conn() (net.Conn, error) {
	if a.file == nil {
		return nil, fmt.Errorf("a channel was lost: %w", syscall.EMFILE)
	}
	defer a.file.Close()
	conn, err := net.FileConn(a.file)
	if err != nil {
		return nil, err
	}
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return nil, errors.Join(errors.New("the agent gave no TCP connection"), conn.Close())
	}
	return &Conn{TCPConn: tcp, Peer: a.Peer}, nil
}

// call sends a request, and reads its first answer.
func call(ctx context.Context, r request) (*net.UnixConn, *answer, error) {
	path := os.Getenv("TCX_CHANNELS")
	if path == "" {
		path = Socket
	}
	agent, err := net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: path})
	if err != nil {
		return nil, nil, fmt.Errorf("%w; the container needs `tcx grant --channels`, or the annotation io.tcx.channels=true", err)
	}
	stop := context.AfterFunc(ctx, func() { agent.Close() })
	r.Version = 1
	var got *answer
	if err = json.NewEncoder(agent).Encode(r); err == nil {
		got, err = receive(agent)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		agent.Close()
		if got != nil {
			got.file.Close()
		}
		return nil, nil, err
	}
	return agent, got, nil
}

var buffers = sync.Pool{New: func() any { return new([maxMessage]byte) }}

func receive(agent *net.UnixConn) (*answer, error) {
	data, control := buffers.Get().(*[maxMessage]byte), make([]byte, syscall.CmsgSpace(4))
	defer buffers.Put(data)
	length, controlLength, _, _, err := agent.ReadMsgUnix(data[:], control)
	if err != nil {
		return nil, err
	}
	var got answer
	if messages, _ := syscall.ParseSocketControlMessage(control[:controlLength]); len(messages) > 0 {
		if files, _ := syscall.ParseUnixRights(&messages[0]); len(files) > 0 {
			got.file = os.NewFile(uintptr(files[0]), "channel")
		}
	}
	if err := json.Unmarshal(data[:length], &got); err != nil {
		got.file.Close()
		return nil, err
	}
	if got.Error != nil {
		return nil, got.Error
	}
	return &got, nil
}

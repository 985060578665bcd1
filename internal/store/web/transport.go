package web

import (
	"context"
	"net"
	"net/http"
	"time"

	"github.com/moeckpt/moeckpt/internal/store"
)

// stallTime is how long a connection may move no byte.
const stallTime = time.Minute

// Tune prepares a transport for many long transfers at once.
func Tune(t *http.Transport) {
	dialer := net.Dialer{Timeout: 10 * time.Second}
	t.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return watchedConn{conn}, nil
	}
	t.Proxy, t.DisableCompression = http.ProxyFromEnvironment, true
	t.MaxIdleConns, t.MaxIdleConnsPerHost, t.IdleConnTimeout = 2*store.InFlight, 2*store.InFlight, stallTime/2
	// HTTP/2 would put all requests on one connection, and servers limit the rate of each.
	t.ForceAttemptHTTP2, t.Protocols = false, new(http.Protocols)
	t.Protocols.SetHTTP1(true)
}

// A watchedConn times out when it stalls. A deadline for a whole request would cut a slow, steady one.
type watchedConn struct{ net.Conn }

func (c watchedConn) Read(data []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(stallTime)) // It fails only on a closed connection, as the read then does.
	return c.Conn.Read(data)
}

func (c watchedConn) Write(data []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(stallTime))
	return c.Conn.Write(data)
}

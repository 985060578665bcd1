package storetest

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

// A Fault answers a request in place of, or by way of, the server's handler.
type Fault func(w http.ResponseWriter, r *http.Request, server http.Handler)

// Network stands before a test's HTTP server. It counts, delays and spoils requests.
type Network struct {
	Latency time.Duration
	// Requests counts all, and Sent the bytes of the answers' bodies.
	Requests, Sent atomic.Int64
	fault          atomic.Pointer[Fault]
}

// Inject sends all requests to a fault, or with nil to the server again.
func (n *Network) Inject(fault Fault) { n.fault.Store(&fault) }

// Wrap returns a handler behind the network.
func (n *Network) Wrap(server http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n.Requests.Add(1)
		time.Sleep(n.Latency)
		if w = (countingWriter{w, &n.Sent}); n.fault.Load() != nil && *n.fault.Load() != nil {
			(*n.fault.Load())(w, r, server)
		} else {
			server.ServeHTTP(w, r)
		}
	})
}

type countingWriter struct {
	http.ResponseWriter
	sent *atomic.Int64
}

func (c countingWriter) Write(data []byte) (int, error) {
	c.sent.Add(int64(len(data)))
	return c.ResponseWriter.Write(data)
}

// ReadFrom lets a file go out by sendfile.
func (c countingWriter) ReadFrom(r io.Reader) (int64, error) {
	n, err := io.Copy(c.ResponseWriter, r)
	c.sent.Add(n)
	return n, err
}

// FirstTries returns a fault that spoils every second try at each distinct request, beginning with the first.
func FirstTries(faults ...Fault) Fault {
	var count atomic.Int64
	spoiled := make(chan map[string]bool, 1)
	spoiled <- map[string]bool{}
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		// The retry of a cut range has a later start and the same end.
		_, end, _ := strings.Cut(r.Header.Get("Range"), "-")
		key, seen := r.Method+r.URL.String()+end, <-spoiled
		spoil := !seen[key]
		seen[key] = spoil
		spoiled <- seen
		if spoil {
			faults[int(count.Add(1))%len(faults)](w, r, server)
		} else {
			server.ServeHTTP(w, r)
		}
	}
}

// Status answers with a status and with headers, given as names and values.
func Status(status int, headers ...string) Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		for i := 0; i < len(headers); i += 2 {
			w.Header().Set(headers[i], headers[i+1])
		}
		w.WriteHeader(status)
	}
}

// CutBody lets the server act, and sends half of its answer.
func CutBody(w http.ResponseWriter, r *http.Request, server http.Handler) {
	answer := httptest.NewRecorder()
	server.ServeHTTP(answer, r)
	maps.Copy(w.Header(), answer.Header())
	if r.Method != http.MethodHead {
		w.Header().Set("Content-Length", strconv.Itoa(answer.Body.Len()))
	}
	w.WriteHeader(answer.Code)
	_, _ = w.Write(answer.Body.Next(answer.Body.Len() / 2)) // The client reports it.
}

// LoseAnswer lets the server act, and drops the connection.
func LoseAnswer(_ http.ResponseWriter, r *http.Request, server http.Handler) {
	server.ServeHTTP(httptest.NewRecorder(), r)
	panic(http.ErrAbortHandler)
}

// IgnoreRange sends the whole of a file.
func IgnoreRange(w http.ResponseWriter, r *http.Request, server http.Handler) {
	r.Header.Del("Range")
	server.ServeHTTP(w, r)
}

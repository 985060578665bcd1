package s3

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
)

// leaseTime is how long, by the server's clock, a lock outlives its last renewal.
const leaseTime = 30 * time.Second

// A holder is the contents of a lock.
type holder struct {
	header
	Token string `json:"token"`
	// Machine is equal for processes that see the same process ids.
	Machine string `json:"machine"`
	Process int    `json:"process"`
	// Renewals gives each renewal another ETag.
	Renewals int `json:"renewals"`
}

// machine is empty where the system cannot tell.
var machine = sync.OnceValue(func() string {
	boot, errBoot := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, errNamespace := os.Readlink("/proc/self/ns/pid")
	host, errHost := os.Hostname()
	if errors.Join(errBoot, errNamespace, errHost) != nil {
		return ""
	}
	return host + " " + namespace + " " + string(boot)
})

func (h *holder) hasDied() bool {
	return h.Machine != "" && h.Machine == machine() && h.Process > 0 && errors.Is(syscall.Kill(h.Process, 0), syscall.ESRCH)
}

// A lease is a lock that this process holds. It is an object, written only on conditions.
type lease struct {
	sink *sink
	path string

	mu      sync.Mutex
	holder  holder
	etag    *string
	renewed time.Time
	ended   bool
}

func (s *sink) Lock(name string) (unlock func(), err error) {
	l := &lease{sink: s, path: s.record(name), holder: holder{header: currentHeader, Token: rand.Text(), Machine: machine(), Process: os.Getpid()}}
	if err := store.InOrder(s.usable, l.take); err != nil {
		return nil, err
	}
	defer s.locked()()
	s.leases[l] = true
	released := make(chan struct{})
	go func() {
		defer crash.Catch()
		for {
			select {
			case <-released:
				return
			case <-time.After(leaseTime / 6):
				_ = l.renewAfter(0) // The sink tries again before its next change.
			}
		}
	}()
	return func() {
		close(released)
		l.release()
	}, nil
}

// read returns who holds the lock now. One that cannot be understood only expires.
func (l *lease) read() (h *holder, etag *string, expired bool, err error) {
	data, out, err := l.sink.get(l.path, maxRecord)
	if err != nil {
		return nil, nil, false, err
	}
	if h, err = decode[holder](l.path, data); err != nil {
		h = new(holder)
	}
	now, known := awsmiddleware.GetServerTime(out.ResultMetadata)
	if !known {
		now = time.Now()
	}
	return h, out.ETag, h.hasDied() || out.LastModified != nil && now.Sub(aws.ToTime(out.LastModified)) > leaseTime, nil
}

// write replaces the lock that has an ETag, or with nil makes one. It fails with ErrLocked if another came first.
func (l *lease) write(over *string) error {
	in, began := sdk.PutObjectInput{IfMatch: over}, time.Now()
	if over == nil {
		in.IfNoneMatch = new("*")
	}
	l.holder.Renewals++
	data, err := json.Marshal(l.holder)
	if err != nil {
		return err
	}
	etag, err := l.sink.put(l.path, data, in)
	if errors.Is(err, errCondition) {
		// An attempt whose answer was lost may have succeeded.
		var now *holder
		if now, etag, _, err = l.read(); err == nil && now.Token != l.holder.Token {
			err = store.ErrLocked
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return store.ErrLocked
	} else if err == nil {
		l.etag, l.renewed = etag, began
	}
	return err
}

func (l *lease) take() error {
	_, etag, expired, err := l.read()
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return l.write(nil)
	case err != nil:
		return err
	case !expired:
		return store.ErrLocked
	}
	return l.write(etag)
}

// renewAfter renews a lease that is at least so old. Losing it is the end of the sink.
func (l *lease) renewAfter(age time.Duration) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended || time.Since(l.renewed) < age {
		return nil
	}
	err := l.write(l.etag)
	if errors.Is(err, store.ErrLocked) {
		l.ended, err = true, web.Failure(l.sink.dst, "another run took over while this one was silent for more than %v", leaseTime)
		l.sink.fail(err)
	}
	return err
}

func (l *lease) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	// After a lost answer or a long silence, the lock may be another's.
	sure := !l.ended && time.Since(l.renewed) < leaseTime/2
	_ = l.sink.Retrier.Do(l.path, func() error { // A lock that is left expires.
		if !sure {
			if now, _, _, err := l.read(); err != nil || now.Token != l.holder.Token {
				return err
			}
		}
		sure = false
		return l.sink.once(l.path, request.remove)
	})
	l.ended = true
	defer l.sink.locked()()
	delete(l.sink.leases, l)
}

// Package web holds what the stores that speak HTTP share: time-outs, retries, and the reading of ranges.
package web

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/store"
)

const (
	attempts = 7
	// longestWait is the most that a server may ask for: twice the window of the Hub's rate limits.
	longestWait = 10 * time.Minute
	// downTime is how long after a failure requests get one attempt, so that a run ends soon once its server has gone.
	downTime = 10 * time.Second
)

// Transient is an error that another attempt may not meet.
type Transient struct {
	Err error
	// After is how long the server asks to be left alone.
	After time.Duration
}

func (t *Transient) Error() string { return t.Err.Error() }
func (t *Transient) Unwrap() error { return t.Err }

// Again marks an error as Transient.
func Again(err error) error { return &Transient{Err: err} }

// TransientStatus reports whether an HTTP status is a time-out, throttling or a passing failure of the server.
func TransientStatus(status int) bool {
	return status == http.StatusRequestTimeout || status == http.StatusTooManyRequests || status >= 500 && status != http.StatusNotImplemented
}

// RetryAfter reads the header of that name, which holds seconds or a date.
func RetryAfter(header http.Header) time.Duration {
	text := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(text, 10, 31); err == nil {
		return time.Duration(seconds) * time.Second
	} else if date, err := http.ParseTime(text); err == nil {
		return time.Until(date)
	}
	return 0
}

// A Retrier repeats requests. The zero value is ready for use.
type Retrier struct {
	// Sleep, if set, stands in for time.Sleep.
	Sleep  func(time.Duration)
	failed atomic.Pointer[time.Time]
}

// Do calls try until it returns an error that is not Transient, or none. The waits between double from
// a quarter of a second, and come to about 16 seconds.
func (r *Retrier) Do(path string, try func() error) error {
	sleep := r.Sleep
	if sleep == nil {
		sleep = time.Sleep
	}
	for attempt, wait := 1, 250*time.Millisecond; ; attempt, wait = attempt+1, 2*wait {
		err := try()
		transient, ok := errors.AsType[*Transient](err)
		if !ok {
			if err == nil {
				r.failed.Store(nil)
			}
			return err
		}
		failed := r.failed.Load()
		if attempt == attempts || transient.After > longestWait || failed != nil && time.Since(*failed) < downTime {
			r.failed.Store(new(time.Now()))
			return errkind.Errorf(store.ErrUnavailable, "%w", Failure(path, "%w; check the network and the endpoint, or try later", transient.Err))
		}
		sleep(max(transient.After, wait*3/4+rand.N(wait/2)))
	}
}

// Failure returns an error of the storage, which begins with the path. It leaves a run resumable.
func Failure(path, format string, values ...any) error {
	err := fmt.Errorf(format, values...)
	return errkind.Errorf(&fs.PathError{Op: "request", Path: path, Err: err}, "%s: %w", path, err)
}

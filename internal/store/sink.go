package store

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"time"
)

// Names that the executor and every sink agree on.
const (
	// InsideStaging is the name of a staging that lies in its destination.
	InsideStaging = ".moeckpt.partial"
	// DataDir is where, in the staging, the finished output can be read before it is published.
	DataDir = "data"
	// RunRecord is the record whose presence says that a run has begun.
	RunRecord = "run.json"
	// SetupLock is held to begin, join or clear away a run. All locks' names end in ".lock".
	SetupLock = "setup.lock"
)

// State says how far the output at a destination has come.
type State int

// The states, in the order in which a run goes through them.
const (
	// Idle is before the RunRecord is saved, and after it is removed or the output is published.
	Idle State = iota
	// Writing leaves what the destination holds untouched.
	Writing
	// Publishing has begun to replace that.
	Publishing
)

// A Sink takes one output, from one process or several, and shows it only when it is whole. Its staging
// keeps the run's records and locks, which Store.List and Store.ReadFile see. Where the files wait is its
// own affair: in a directory that is renamed, or in uploads to their final keys.
type Sink interface {
	Files
	// Staging returns the path of the staging.
	Staging() string
	State() State
	// Check refuses to begin an output of size bytes that could not be finished.
	Check(size int64) error
	// Lock takes a lock that ends with its holder, or fails with ErrLocked.
	Lock(name string) (unlock func(), err error)
	// Reset discards all files and records. The caller holds the SetupLock, and nobody holds another.
	Reset() error
	// Save replaces a record all at once, and durably. Nil data removes it.
	Save(record string, data []byte) error
	// Publish shows the finished files at the destination. After an error or a crash it is called again.
	Publish(Publication) error
	// Close removes an idle staging in which nobody holds a lock.
	Close() error
}

// Files takes the files of an output, by names relative to it. A range may come more than once, but
// always with the same bytes.
type Files interface {
	// Create begins a file anew. What is never written is zero.
	Create(name string, size int64) error
	// WriteAt takes ranges in any order, from any goroutine.
	WriteAt(name string, data []byte, offset int64) error
	// WriteBack is a hint to send a range on its way to storage and, if wait is set, to wait for it.
	WriteBack(name string, offset, size int64, wait bool) error
	// Sync makes what was written durable. A sink that cannot do so answers Has with false until Finish.
	Sync(name string) error
	// Finish makes a file durable, when all of it has been written.
	Finish(name string) error
	// Has reports whether a file is there with all that any process has synced or finished.
	Has(name string, size int64) bool
}

// A Publication says how to publish. Frameworks know a checkpoint by its marker, so the old
// marker must go before anything else, and the new one must come last.
type Publication struct {
	Marker string
	// Verify is called with the staging's DataDir, and must have passed before the marker appears.
	Verify func(dir string) error
	// CheckOld must pass before anything in the destination is replaced, and returns the old marker.
	// aside is where an interrupted Publish has put part of the old output, if anywhere.
	CheckOld func(aside string) (marker string, err error)
}

// Bystander reports whether an entry of a destination belongs to no checkpoint.
func Bystander(name string) bool { return name == InsideStaging || name == "lost+found" }

// IsStaging reports whether a directory holds the records of a run.
func IsStaging(dir string) bool {
	return Exists(Join(dir, RunRecord)) && (filepath.Base(dir) == InsideStaging || Exists(Join(dir, SetupLock)))
}

// LockSetup waits for the SetupLock, which is only ever held briefly.
func LockSetup(ctx context.Context, s Sink) (unlock func(), err error) {
	for {
		if unlock, err := s.Lock(SetupLock); !errors.Is(err, ErrLocked) {
			return unlock, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// Busy reports whether any process is at work on the output. The caller holds the SetupLock.
func Busy(s Sink) bool {
	for _, name := range Names(s.Staging()) {
		if strings.HasSuffix(name, ".lock") && name != SetupLock {
			unlock, err := s.Lock(name)
			if err != nil {
				return true
			}
			unlock()
		}
	}
	return false
}

// InOrder runs steps until one fails.
func InOrder(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

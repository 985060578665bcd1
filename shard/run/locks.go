package run

import (
	"context"
	"errors"
	"time"

	"github.com/moeckpt/moeckpt/internal/store"
)

// tryLock returns no function if another process holds the lock.
func (r *runner) tryLock(name string) (unlock func(), err error) {
	if unlock, err = r.sink.Lock(name); err == nil {
		return unlock, nil
	} else if errors.Is(err, store.ErrLocked) {
		err = nil
	}
	return nil, err
}

func (r *runner) isHeld(name string) (bool, error) {
	unlock, err := r.tryLock(name)
	if unlock != nil {
		unlock()
	}
	return unlock == nil && err == nil, err
}

// awaitLock waits without a time limit, so it is only for locks whose holders never wait for another process.
func (r *runner) awaitLock(ctx context.Context, name string) (unlock func(), err error) {
	for pause := new(backoff); unlock == nil && err == nil; {
		if unlock, err = r.tryLock(name); unlock == nil && err == nil {
			err = pause.sleep(ctx)
		}
	}
	return unlock, err
}

// A backoff is a pause that grows, so that a short wait ends soon and a long one asks little of the storage.
type backoff struct{ length time.Duration }

func (b *backoff) sleep(ctx context.Context) error {
	b.length = min(b.length*5/4+time.Millisecond, 2*time.Second)
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(b.length):
		return nil
	}
}

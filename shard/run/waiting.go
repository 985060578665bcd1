package run

import (
	"context"
	"slices"
	"time"

	"github.com/moeckpt/moeckpt/internal/store"
)

// defaultPatience is how long a part waits for others that live but record no progress, as when a node hangs.
// To give up costs only time: the part that finishes last verifies the share instead.
const defaultPatience = 10 * time.Minute

// awaitParts waits until all parts have written, since every layer lies in the files of many. It waits only
// while all of them are at work, and else returns those that have not finished.
func (v *verifier) awaitParts(ctx context.Context) (waiting []int, err error) {
	journals := make([]*journal, v.Part.Count)
	if err := v.refresh(journals); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(journals, func(j *journal) bool { return j.finished() && j.Version < journalVersion }) {
		// A part of an earlier release is taken over by the last, which must not hold the publish lock for that.
		v.releaseOwn()
		_, waiting, err = v.gather(ctx)
		return waiting, err
	}
	for pause, progressed := new(backoff), time.Now(); len(unfinished(journals)) > 0; {
		worthwhile, err := v.allAtWork(ctx, unfinished(journals))
		if worthwhile = worthwhile && time.Since(progressed) < v.patience; worthwhile {
			err = pause.sleep(ctx)
		} else {
			// First let go, then look: a part that finishes meanwhile must not count on this one.
			v.releaseOwn()
		}
		before := progressOf(journals)
		if err == nil {
			err = v.refresh(journals)
		}
		if err != nil {
			return nil, err
		} else if !worthwhile {
			break
		} else if !slices.Equal(before, progressOf(journals)) {
			progressed = time.Now()
		}
	}
	return unfinished(journals), nil
}

// refresh reads the journals that were not finished again.
func (v *verifier) refresh(journals []*journal) (err error) {
	for _, part := range unfinished(journals) {
		if journals[part], err = v.loadJournal(part); err != nil {
			return err
		}
	}
	var done int64
	for file, part := range owners(v.plan.Files, len(journals)) {
		if journals[part].finished() {
			done += v.plan.Files[file].Image.Size
		}
	}
	v.Shares.Waiting(done, v.plan.Size())
	return nil
}

// progressOf returns bytes that change whenever a part records work.
func progressOf(journals []*journal) (progress []byte) {
	for _, j := range journals {
		if j != nil {
			progress = append(progress, j.Done...)
		}
	}
	return progress
}

// allAtWork reports whether each of the parts has a living process, or has finished since it was listed.
func (r *runner) allAtWork(ctx context.Context, parts []int) (bool, error) {
	for _, part := range parts {
		if alive, err := r.isAlive(ctx, part); err != nil {
			return false, err
		} else if alive {
			continue
		}
		if j, err := r.loadJournal(part); !j.finished() {
			return false, err
		}
	}
	return true, nil
}

// isAlive asks the part's own lock last. That needs the setup lock, or a part that is starting would be refused.
func (r *runner) isAlive(ctx context.Context, part int) (bool, error) {
	if held, err := r.isHeld(shareLock(part)); held || err != nil {
		return held, err
	}
	unlock, err := store.LockSetup(ctx, r.sink)
	if err != nil {
		return false, err
	}
	defer unlock()
	return r.isHeld(partLock(part))
}

package run

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/store"
)

// The parts of a run divide its verification into as many shares. Whoever holds a share's lock will verify it.
// A part takes the lock of its own share before it writes, and those of the others only if they are free by the
// time it has done its own. It leaves when every share has a result or another holder. Each holder looks at all
// shares again after it has let go, so the last one sees every result, and publishes.

// Shares lets the parts of a run divide Options.Verify between them.
type Shares struct {
	// Verify is shown the finished output, and checks one share of it. Its report is JSON.
	Verify func(dir string, share Part) (report []byte, passed bool, err error)
	// Conclude is given all reports before the output is published. If a share has failed, it is given those
	// that there are instead, and returns the run's error.
	Conclude func(reports [][]byte) error
	// Waiting is told how many bytes of the output lie in finished parts, from the moment that this one is.
	Waiting func(done, total int64)
}

// shareVersion covers share-I.json and the seal. Bump it when verify divides a model differently.
const shareVersion = 1

// A shareRecord is share-I.json. Without a Stamp it says only that part I was asked to verify.
type shareRecord struct {
	Version int `json:"format_version"`
	// Stamp identifies the state of the output that was verified.
	Stamp  string          `json:"stamp,omitempty"`
	Passed bool            `json:"passed,omitempty"`
	Report json.RawMessage `json:"report,omitempty"`
}

func (s shareRecord) version() int { return s.Version }

const sharePrefix = "share-"

func shareName(index int) string { return fmt.Sprintf("%s%d.json", sharePrefix, index) }
func shareLock(index int) string { return fmt.Sprintf("%s%d.lock", sharePrefix, index) }

// A verifier is one process's work on the shares.
type verifier struct {
	*runner
	result *Result
	// unlockOwn is set while the process holds the lock of its own share.
	unlockOwn func()
	// records has the result of each share that is known for the output with this stamp.
	stamp   string
	records []*shareRecord
}

// runWithShares is run for a part that verifies.
func (r *runner) runWithShares(ctx context.Context) (result *Result, err error) {
	v := &verifier{runner: r, result: &Result{Part: r.Part}, records: make([]*shareRecord, r.Part.Count)}
	defer v.releaseOwn()
	if err := store.InOrder(v.reserveOwn, v.forgetFailures, func() error { return r.writeOwn(ctx, v.result) }); err != nil {
		return nil, err
	}
	if v.result.Waiting, err = v.awaitParts(ctx); err != nil || len(v.result.Waiting) > 0 {
		return v.result, err
	}
	// A sink shows its output only while it publishes, so the first attempt to do that is broken off.
	err = v.publishSealed(ctx, func(dir, stamp string, unlock func()) error {
		unlock()
		v.stamp = stamp
		return cmp.Or(v.verifyFreeShares(ctx, dir), errPreviewed)
	})
	switch {
	case !errors.Is(err, errPreviewed):
		return v.result, err
	case slices.ContainsFunc(v.records, func(s *shareRecord) bool { return s != nil && !s.Passed }):
		return nil, cmp.Or(v.conclude(), errors.New("a share of the output failed its verification"))
	case len(v.result.Verifying) > 0:
		return v.result, nil
	}
	return v.result, v.publishSealed(ctx, func(_, stamp string, _ func()) error {
		if stamp != v.stamp {
			return errOutputChanged
		}
		return store.InOrder(v.conclude, func() error { return v.checkSource(ctx) })
	})
}

var (
	errPreviewed     = errors.New("the output is not to be published yet")
	errOutputChanged = errors.New("the output changed while it was being verified")
)

// reserveOwn tells the other parts that this one will verify its share. It does nothing if another has taken that over.
func (v *verifier) reserveOwn() (err error) {
	if v.unlockOwn, err = v.tryLock(shareLock(v.Part.Index)); v.unlockOwn == nil {
		return err
	}
	if saved, err := v.loadShare(v.Part.Index); saved != nil || err != nil {
		return err
	}
	return v.saveRecord(shareName(v.Part.Index), shareRecord{Version: shareVersion})
}

func (v *verifier) releaseOwn() {
	if v.unlockOwn != nil {
		v.unlockOwn()
		v.unlockOwn = nil
	}
}

// loadShare returns nil for a record that is damaged or from another release, so that its share is verified again.
func (r *runner) loadShare(index int) (*shareRecord, error) {
	record, err := load[shareRecord](r.sink, shareName(index), shareVersion)
	if errors.Is(err, ErrUnfinished) || record != nil && record.Version != shareVersion {
		return nil, nil
	}
	return record, err
}

// forgetFailures has the shares that failed in an earlier attempt verified again: the fault may have been the machine's.
func (v *verifier) forgetFailures() error {
	if !v.sealed() {
		return nil
	}
	for index := range v.Part.Count {
		record, err := v.loadShare(index)
		if record != nil && record.Stamp != "" && !record.Passed {
			err = v.sink.Save(shareName(index), nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// verifyFreeShares goes round the shares, from its own, until each has a result or is in another part's hands.
func (v *verifier) verifyFreeShares(ctx context.Context, dir string) error {
	for again := true; again; {
		again, v.result.Verifying = false, nil
		for n := range v.Part.Count {
			index := (v.Part.Index + n) % v.Part.Count
			locked, err := v.settle(ctx, dir, index)
			if err != nil {
				return err
			}
			if again = again || locked; v.records[index] == nil {
				v.result.Verifying = append(v.result.Verifying, index)
			}
		}
	}
	slices.Sort(v.result.Verified)
	slices.Sort(v.result.Verifying)
	return nil
}

// settle finds a share's result, or makes it if the share is free. It reports whether it has held the share's lock.
func (v *verifier) settle(ctx context.Context, dir string, index int) (locked bool, err error) {
	var unlock func()
	if index == v.Part.Index && v.unlockOwn != nil {
		unlock = v.releaseOwn
	} else if found, err := v.findResult(index); found || err != nil {
		return false, err
	} else if unlock, err = v.tryLock(shareLock(index)); unlock == nil {
		return false, err
	}
	defer unlock()
	if found, err := v.findResult(index); found || err != nil {
		return true, err
	}
	return true, v.verifyShare(ctx, dir, index)
}

func (v *verifier) findResult(index int) (found bool, err error) {
	if v.records[index] == nil {
		var record *shareRecord
		if record, err = v.loadShare(index); record != nil && record.Stamp == v.stamp {
			v.records[index] = record
		}
	}
	return v.records[index] != nil, err
}

// verifyShare records a result only if neither the source nor the output has changed under it.
func (v *verifier) verifyShare(ctx context.Context, dir string, index int) (err error) {
	record := &shareRecord{Version: shareVersion}
	if record.Report, record.Passed, err = v.Shares.Verify(dir, Part{Index: index, Count: v.Part.Count}); err != nil {
		return err
	}
	if err := v.checkInputs(ctx); err != nil {
		return err
	}
	if record.Stamp, err = v.stampOf(ctx, dir); err != nil {
		return err
	} else if record.Stamp != v.stamp {
		return errOutputChanged
	}
	v.records[index], v.result.Verified = record, append(v.result.Verified, index)
	return v.saveRecord(shareName(index), record)
}

func (v *verifier) conclude() error {
	var reports [][]byte
	for _, record := range v.records {
		if record != nil {
			reports = append(reports, record.Report)
		}
	}
	return v.Shares.Conclude(reports)
}

// checkSource makes the checks of the source that are left to the part that publishes.
func (v *verifier) checkSource(ctx context.Context) error {
	journals, err := v.loadJournals(v.Part.Count)
	if err != nil {
		return err
	}
	for _, j := range journals {
		if j != nil && v.trusts(j) {
			v.audit.inherit(j)
		}
	}
	return store.InOrder(
		func() error { return v.audit.checkFiles(ctx, v.Workers, v.Warn) },
		func() error { return v.checkInputs(ctx) },
		func() error { return v.checkSample(ctx) },
	)
}

// leavesToVerifiers reports whether a part that was not asked to verify should leave publishing to others that were.
// If none is at work it goes ahead, since that is how an output is published in spite of its verification.
// The caller holds the publish lock.
func (r *runner) leavesToVerifiers() (bool, error) {
	if !slices.ContainsFunc(store.Names(r.sink.Staging()), func(name string) bool { return strings.HasPrefix(name, sharePrefix) }) {
		return false, nil
	}
	if r.completed && r.sealed() { // A verifier has begun since this part finished.
		return true, nil
	}
	for index := range r.Part.Count {
		if held, err := r.isHeld(shareLock(index)); held || err != nil {
			return true, err
		}
	}
	r.Warn("another part was given --verify, but this one was not, so it publishes the output unverified")
	return false, nil
}

package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/store"
)

const (
	publishLock = "publish.lock"
	startAgain  = "start again with --overwrite in place of --resume"
)

func partLock(index int) string { return fmt.Sprintf("part-%d.lock", index) }

// claim begins a run or joins the one that is staged, and locks the process's part of it.
func (r *runner) claim(ctx context.Context) (unlock func(), err error) {
	unlockSetup, err := store.LockSetup(ctx, r.sink)
	if err != nil {
		return nil, err
	}
	defer unlockSetup()
	idle := r.sink.State() == store.Idle
	if !idle {
		err = r.join()
	}
	if (idle || err != nil) && store.Busy(r.sink) {
		return nil, r.errBusy()
	} else if idle || r.startsAgain() && errors.Is(err, ErrUnfinished) {
		err = r.begin()
	}
	if err != nil {
		return nil, err
	}
	if unlock, err = r.sink.Lock(partLock(r.Part.Index)); errors.Is(err, store.ErrLocked) {
		return nil, r.errBusy()
	}
	return unlock, err
}

func (r *runner) begin() error {
	if r.Part.gaps {
		return errors.New("--part auto: a job array that begins an output must have consecutive tasks, such as --array=0-7")
	}
	return store.InOrder(r.sink.Reset, func() error { return r.saveRecord(store.RunRecord, r.identity) })
}

// join takes the process's place in the run that has begun, or says why it has none.
func (r *runner) join() error {
	staging := r.sink.Staging()
	begun, err := load[identity](r.sink, store.RunRecord, journalVersion)
	if err != nil || begun == nil {
		return cmp.Or(err, r.errBusy())
	}
	part, fits := r.Part.within(*begun)
	current := begun.Version == journalVersion
	switch {
	case !r.Resume && !r.shared:
		return errkind.Errorf(ErrUnfinished, "%s holds an unfinished output; go on with --resume, or start again with --overwrite", staging)
	case current && begun.Plan != r.identity.Plan:
		return errkind.Errorf(ErrUnfinished, "%s was begun with other options or another model; repeat those options, or %s", staging, startAgain)
	case begun.Source != r.identity.Source || current && begun.Sample != r.identity.Sample:
		return r.errSourceChanged()
	case !fits:
		return errkind.Errorf(ErrUnfinished, "%s was begun in %d parts; give --part I/%d, or %s", staging, begun.Parts, begun.Parts, startAgain)
	case begun.BareMarker && r.verifies:
		return errkind.Errorf(ErrUnfinished, "%s was begun without --verify, which an object store must know from the start; go on without it, and run moeckpt verify afterwards", staging)
	case !current:
		if err := r.upgrade(begun); err != nil {
			return err
		}
	}
	r.identity, r.Part = *begun, part
	return nil
}

// upgrade takes over a run that an earlier release began. That release may have planned the same
// command differently. Its files are then of no use, but its journals still say which parts have run.
func (r *runner) upgrade(begun *identity) error {
	switch {
	case store.Busy(r.sink):
		return r.errBusy()
	case begun.Plan == r.identity.Plan:
	case r.sink.State() == store.Publishing:
		r.Warn(r.dst + " is published as an earlier release wrote it, which may have been with other options")
		return nil
	default:
		journals, err := r.loadJournals(begun.Parts)
		if err == nil {
			err = r.sink.Reset()
		}
		for part, j := range journals {
			if err == nil && j.finished() {
				err = r.saveRecord(journalName(part), j)
			}
		}
		if err != nil {
			return err
		}
	}
	begun.Version, begun.Plan, begun.Sample = journalVersion, r.identity.Plan, r.identity.Sample
	return r.saveRecord(store.RunRecord, begun)
}

func (r *runner) errSourceChanged() error {
	return errkind.Errorf(errors.Join(ErrSourceChanged, ErrUnfinished), "%s was begun from a source that has changed since; %s", r.sink.Staging(), startAgain)
}

func (r *runner) errBusy() error {
	if store.IsRemote(r.dst) {
		return errkind.Errorf(ErrBusy, "another run is writing %s; wait for it or stop it; one that died on another machine counts for 30 seconds more", r.dst)
	}
	return errkind.Errorf(ErrBusy, "another run is writing %s; wait for it or stop it", r.dst)
}

package run

import (
	"context"

	"github.com/moeckpt/moeckpt/internal/store"
)

// writerOf returns a writer of one part's files.
func (r *runner) writerOf(part Part) *writer {
	owner := owners(r.plan.Files, part.Count)
	w := r.newWriter(func(file int) bool { return owner[file] == part.Index })
	w.save = func(j *journal) error { return r.saveRecord(journalName(part.Index), j) }
	return w
}

// writePart writes what is left of a part, whose lock the caller holds, and returns how much that was.
func (r *runner) writePart(ctx context.Context, part Part) (int64, error) {
	saved, err := r.loadJournal(part.Index)
	if r.resumed = r.resumed || saved != nil; err == nil && r.CheckSource != nil {
		err = r.CheckSource(part)
	}
	if err != nil {
		return 0, err
	}
	w := r.writerOf(part)
	if w.journal, err = r.reusable(ctx, w, saved); err == nil && w.journal == nil {
		err = store.InOrder(func() error { return r.forget(part, saved.finished()) }, func() error { return w.begin(ctx) })
	}
	if err != nil {
		return 0, err
	}
	done, total := w.bytes()
	r.completed = r.completed || !w.journal.finished()
	return total - done, w.finish(ctx)
}

// reusable returns the journal to go on from, or nil if the part must begin again.
func (r *runner) reusable(ctx context.Context, w *writer, saved *journal) (*journal, error) {
	if fits, err := w.fits(ctx, saved); !fits {
		return nil, err
	}
	if r.trusts(saved) {
		r.audit.inherit(saved)
		return saved, nil
	}
	// The source's files have other versions, as after a chmod or a copy, or an earlier release wrote the journal.
	// Only the contents can show whether its work still holds.
	switch same, err := w.reproduces(ctx, saved); {
	case err != nil:
		return nil, err
	case same:
		saved.Version, saved.Inputs, saved.Unaudited, saved.Sums = journalVersion, r.inputs, r.audit.pending(), r.audit.sums()
		return saved, w.save(saved)
	case saved.Version == journalVersion && !r.startsAgain():
		return nil, r.errSourceChanged()
	}
	return nil, nil
}

// trusts reports whether a journal can be believed without reading the source: it has this release's way of
// cutting jobs, and the source's files are unchanged.
func (r *runner) trusts(j *journal) bool { return j.Version == journalVersion && j.Inputs == r.inputs }

// forget removes a part's journal and any seal, which must be gone before its files are emptied. If the part
// had finished, another process may be publishing those files.
func (r *runner) forget(part Part, finished bool) error {
	if finished {
		unlock, err := r.sink.Lock(publishLock)
		if err != nil {
			return r.errBusy()
		}
		defer unlock()
		if r.sink.State() != store.Writing {
			return r.errBusy()
		}
	}
	if r.Part.Count > 1 && r.sealed() {
		if err := r.sink.Save(sealName, nil); err != nil {
			return err
		}
	}
	return r.sink.Save(journalName(part.Index), nil)
}

// gather returns the journals of all parts, and lists the parts that have yet to write what this process would.
func (r *runner) gather(ctx context.Context) (journals []*journal, waiting []int, err error) {
	journals, err = r.loadJournals(r.identity.Parts)
	waiting = unfinished(journals)
	for i := 0; i < len(journals) && len(waiting) == 0 && err == nil; i++ {
		part, same := Part{Index: i, Count: len(journals)}, true
		switch j := journals[i]; {
		case r.trusts(j):
			r.audit.inherit(j)
		case j.Version < journalVersion:
			journals[i], err = r.takeOver(ctx, part)
			same = journals[i].finished()
		default:
			if same, err = r.writerOf(part).reproduces(ctx, j); err == nil && !same && !r.startsAgain() {
				err = r.errSourceChanged()
			}
		}
		if !same {
			waiting = append(waiting, i)
		}
	}
	return journals, waiting, err
}

// takeOver confirms or redoes a part that an earlier release finished, since nobody would know to
// run it again. It returns no journal if that part's own process is at work.
func (r *runner) takeOver(ctx context.Context, part Part) (*journal, error) {
	unlock, err := r.tryLock(partLock(part.Index))
	if unlock == nil {
		return nil, err
	}
	defer unlock()
	if _, err := r.writePart(ctx, part); err != nil {
		return nil, err
	}
	return r.loadJournal(part.Index)
}

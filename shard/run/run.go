// Package run owns the execution of a plan: the workers, the journal, and the sharing of a run
// between processes that have only the destination's store in common.
//
// The output goes to the store's sink. Jobs fill in the tensors, in any order, and their CRCs combine
// into each file's. The frames follow, the output is verified if asked, the source is checked for
// changes, and only then is it published. A journal never records more than what has been synced, so
// a resumed run ends with the same bytes however the last one stopped.
package run

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/shard"
)

const (
	defaultMemory = 416 << 20
	// maxWorkers keeps the files in use at once, with those that the pools hold, under 256.
	maxWorkers = 64
)

// The kinds of refusal that a program may want to handle, for errors.Is.
var (
	// ErrExists says that the destination holds something that may not be replaced. It is also fs.ErrExist.
	ErrExists = store.ErrExists
	// ErrUnfinished says that an unfinished output can be neither read nor, with these options, resumed.
	ErrUnfinished = errors.New("the output is unfinished")
	// ErrBusy says that another process is writing the destination.
	ErrBusy = errors.New("another run is writing the destination")
	// ErrSourceChanged says that the source changed during the run, or since its output was begun.
	ErrSourceChanged = store.ErrChanged
)

// Options says how to run a plan. The zero value writes a new directory with all cores.
type Options struct {
	// Manifest is written as moeckpt.json, with the files and their checksums filled in.
	Manifest manifest.Manifest
	// Source identifies the state of the source's files, and Settings all choices that the plan's
	// headers do not show. A run is resumed or joined only if both are unchanged.
	Source, Settings string
	// Inputs lists the files that the plan was made from. If one changes, nothing is published.
	Inputs []Input
	// CheckSource, if set, runs before anything is written. It may confine itself to the part's share.
	CheckSource func(Part) error
	// Verify, if set, is shown the finished output. If it fails, nothing is published.
	Verify func(dir string) error
	// Shares, if set too, takes the place of Verify in a run of several parts.
	Shares *Shares

	Overwrite, Resume bool
	Part              Part
	Workers           int
	// Memory bounds the workers' buffers, in bytes.
	Memory int64
	NoSync bool
	// Sparse leaves holes in place of tensors.
	Sparse bool
	// Clone shares the source's disk blocks where the plan's offsets and the file system allow.
	Clone bool
	// Progress is told the bytes done and to do, by one goroutine at a time.
	Progress func(done, total int64)
	// Checking is Progress for files that are only read, to compare them.
	Checking func(done, total int64)
	// Warn is told of what is amiss but does not fail the run.
	Warn func(warning string)

	shared          bool // Part was given
	verifies        bool // Verify was given
	workersGiven    bool
	store           store.Store // stands in for that of the destination
	checkpointEvery time.Duration
	patience        time.Duration
}

// Result says what one process did.
type Result struct {
	// Part is the process's place, which for a job array's rerun is known only from the journal.
	Part Part
	// Written counts the bytes of tensors that this process wrote.
	Written int64
	// Shared counts those of them whose blocks it shares with the source.
	Shared int64
	// Published is false if the output still waits for other parts, or another is publishing it.
	Published bool
	// Waiting lists the parts that have not finished.
	Waiting []int
	// Verified lists the Shares that this process verified, and Verifying those that it left to others who are at it.
	Verified, Verifying []int
}

// Stopped is the error of a run that has left a staging from which it can be resumed.
type Stopped struct {
	Staging string
	Err     error
}

func (s *Stopped) Error() string { return s.Err.Error() }
func (s *Stopped) Unwrap() error { return s.Err }

// Run writes a plan, or one part of it, and publishes the output at dst if it is then whole.
func Run(ctx context.Context, plan *shard.Plan, dst string, o Options) (*Result, error) {
	r, err := newRunner(dst, o)
	if err != nil {
		return nil, err
	}
	old, err := r.checkDestination(ctx)
	if err != nil {
		return nil, err
	}
	r.plan, r.inputs, r.audit = plan, inputsDigest(r.Inputs), newAudit(plan.Sources(), r.Inputs)
	r.identity = identity{
		Version: journalVersion, Source: r.Source, Plan: digest(plan, r.Settings),
		Parts: r.Part.Count, FirstTask: r.Part.firstTask, BandBytes: r.bandBytes(),
	}
	r.hideLatency()
	r.planUploads()
	defer func() {
		if err := r.sink.Close(); err != nil {
			r.Warn(err.Error())
		}
	}()
	if done, err := r.alreadyWritten(ctx, old); err != nil {
		return nil, err
	} else if done {
		return &Result{Part: r.Part, Published: true}, nil
	}
	if err := r.sink.Check(r.roomNeeded()); err != nil {
		return nil, err
	}
	if r.identity.Sample, err = r.sample(ctx); err != nil {
		return nil, err
	}
	r.hideLatency() // The sample may have shown a mounted file system to be slow.
	unlock, err := r.claim(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	result, err := r.run(ctx)
	if err != nil {
		return nil, r.stop(ctx, err)
	}
	return result, nil
}

// CheckDestination makes the checks of dst with which Run begins, and changes nothing.
func CheckDestination(dst string, o Options) error { return DryRun(context.Background(), dst, o) }

// DryRun is CheckDestination with a context: under Overwrite it reads the earlier output.
func DryRun(ctx context.Context, dst string, o Options) error {
	r, err := newRunner(dst, o)
	if err != nil {
		return err
	}
	if old, err := r.checkDestination(ctx); err != nil || old != nil && !r.Overwrite {
		return err
	}
	return r.sink.Check(0)
}

func (o *Options) setDefaults() {
	o.shared, o.workersGiven = o.Part.Count > 0, o.Workers > 0
	o.Part.Count = max(o.Part.Count, 1)
	o.Workers = min(cmp.Or(o.Workers, cores.Count()), maxWorkers)
	o.Memory = cmp.Or(o.Memory, defaultMemory)
	o.checkpointEvery = cmp.Or(o.checkpointEvery, 5*time.Second)
	o.patience = cmp.Or(o.patience, defaultPatience)
	if o.Warn == nil {
		o.Warn = func(string) {}
	}
	if o.verifies = o.Verify != nil; !o.verifies {
		o.Verify = func(string) error { return nil }
	}
}

// startsAgain reports whether staged work that does not fit this run is to be discarded.
func (o *Options) startsAgain() bool { return o.Overwrite && !o.Resume }

// bandBytes returns how much of a matrix to transpose at once. 32 MiB take an expert of DeepSeek-V3
// or gpt-oss whole. Twice that halves the reads of one of Llama 4, where few workers leave the room.
func (o *Options) bandBytes() int {
	const least, usual = 1 << 20, 32 << 20
	if 2*usual*int64(o.Workers+1) <= o.Memory {
		return 2 * usual
	}
	return int(min(usual, max(o.Memory/3, least)))
}

// A runner is one process's work on one output.
type runner struct {
	Options
	dst      string
	sink     store.Sink
	plan     *shard.Plan
	identity identity
	inputs   string // the digest of Inputs
	audit    *audit
	cloning  cloning
	// compared holds the files of an earlier output that need not be read again.
	compared map[writtenFile]bool
	// resumed is set if the staging holds an earlier process's work, and written once this one's is whole.
	resumed, written bool
	// completed says that it was not whole before.
	completed bool
}

func newRunner(dst string, o Options) (r *runner, err error) {
	if o.setDefaults(); o.store == nil {
		if o.store, err = store.For(dst); err != nil {
			return nil, err
		}
	}
	if store.IsRemote(dst) {
		o.waitInParallel()
	}
	r = &runner{Options: o, dst: store.Anchor(dst), compared: map[writtenFile]bool{}}
	r.sink, err = o.store.Sink(r.dst, o.NoSync)
	return r, err
}

func (r *runner) run(ctx context.Context) (result *Result, err error) {
	if r.verifies && r.Shares != nil && r.Part.Count > 1 {
		return r.runWithShares(ctx)
	}
	result = &Result{Part: r.Part}
	if err := r.writeOwn(ctx, result); err != nil {
		return nil, err
	}
	var journals []*journal
	if r.written {
		// Each part records that it has finished before it looks at the others, so the last sees them all.
		if journals, result.Waiting, err = r.gather(ctx); err != nil || len(result.Waiting) > 0 {
			return result, err
		}
	}
	result.Published, err = r.publish(ctx, journals)
	return result, err
}

// writeOwn writes the process's part, unless publishing has begun.
func (r *runner) writeOwn(ctx context.Context, result *Result) (err error) {
	if r.resumed = r.sink.State() == store.Publishing; r.resumed {
		return nil
	}
	if result.Written, err = r.writePart(ctx, r.Part); err != nil {
		return err
	}
	r.written, result.Shared = true, r.cloning.bytes.Load()
	return r.checkInputs(ctx)
}

// stop keeps or gives up the staging of a run that has failed, and returns the error to report.
func (r *runner) stop(ctx context.Context, err error) error {
	// A source that changes shows up in many ways: a short read, a wrong CRC, a failed verification.
	if ctx.Err() == nil && !errors.Is(err, ErrSourceChanged) && r.sink.State() == store.Writing {
		if changed := r.checkInputs(ctx); errors.Is(changed, ErrSourceChanged) {
			err = changed
		}
	}
	var storageError *fs.PathError
	othersWork := r.resumed || r.shared
	resumable := othersWork || r.written || errors.As(err, &storageError) || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
	if errors.Is(err, errTouched) || resumable && !errors.Is(err, ErrSourceChanged) {
		return &Stopped{r.sink.Staging(), err}
	}
	// The source is at fault, so trying again cannot help.
	if !othersWork {
		_ = r.sink.Save(store.RunRecord, nil) // The error that led here matters more.
	}
	return err
}

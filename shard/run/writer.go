package run

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/shard"
)

// lastCheckpointTime is how long a stopping run may spend on saving its progress.
const lastCheckpointTime = 500 * time.Millisecond

// A writer fills some of the plan's files, and keeps their journal.
type writer struct {
	*runner
	out      store.Files
	files    []int // as indices into the plan's
	jobs     []shard.Job
	progress func(done, total int64)
	// save stores the journal.
	save func(*journal) error

	mu          sync.Mutex
	journal     *journal
	dirty       map[int]bool // files that finished jobs wrote since the last checkpoint
	done, total int64
}

func (r *runner) newWriter(wanted func(file int) bool) *writer {
	w := &writer{runner: r, out: r.sink, progress: r.Progress, dirty: map[int]bool{}}
	for file := range r.plan.Files {
		if wanted(file) {
			w.files = append(w.files, file)
		}
	}
	switch {
	case r.Sparse:
	case r.identity.Gathered:
		w.jobs = r.plan.GatheredJobs(wanted, r.identity.BandBytes)
		if sink, inParts := r.sink.(store.PartSink); inParts {
			w.inWaves(sink)
		}
	default:
		w.jobs = r.plan.Jobs(wanted, r.identity.BandBytes)
	}
	return w
}

// dry returns a writer that works out the checksums of the given jobs, and writes nothing.
func (w *writer) dry(jobs []shard.Job) *writer {
	return &writer{
		runner: w.runner, out: discard{}, files: w.files, jobs: jobs, progress: w.Checking,
		save: func(*journal) error { return nil }, dirty: map[int]bool{},
	}
}

type discard struct{}

func (discard) Create(string, int64) error                 { return nil }
func (discard) WriteAt(string, []byte, int64) error        { return nil }
func (discard) WriteBack(string, int64, int64, bool) error { return nil }
func (discard) Sync(string) error                          { return nil }
func (discard) Finish(string) error                        { return nil }
func (discard) Has(string, int64) bool                     { return false }

func (w *writer) name(file int) string { return w.plan.Files[file].Path }

// begin makes the files anew, at their full size. What is never written stays zero.
func (w *writer) begin(ctx context.Context) error {
	w.journal = &journal{Version: journalVersion, Inputs: w.inputs, Done: make([]byte, arith.CeilDiv(len(w.jobs), 8)), Terms: map[int][]uint32{}}
	for _, file := range w.files {
		w.journal.Terms[file] = make([]uint32, len(w.plan.Files[file].Tensors))
	}
	sink, inParts := w.out.(store.PartSink)
	if !inParts {
		return forEach(ctx, w.Workers, w.files, func(file int) error { return w.out.Create(w.name(file), w.plan.Files[file].Image.Size) })
	}
	w.journal.Uploaded = map[int]map[int]uint32{}
	for _, file := range w.files {
		w.journal.Uploaded[file] = map[int]uint32{}
	}
	return forEach(ctx, w.Workers, w.files, func(file int) error {
		return sink.Begin(w.name(file), w.plan.Files[file].Image.Size, w.name(file) == w.Manifest.Marker && !w.identity.BareMarker)
	})
}

// fits reports whether a journal is of these files and jobs, and the files are still there.
func (w *writer) fits(ctx context.Context, j *journal) (bool, error) {
	if j == nil || len(j.Done) != arith.CeilDiv(len(w.jobs), 8) {
		return false, nil
	}
	var misfit atomic.Bool
	err := forEach(ctx, w.Workers, w.files, func(file int) (err error) {
		planned, there := w.plan.Files[file], false
		if sink, inParts := w.out.(store.PartSink); inParts && !j.finished() {
			there, err = holdsUploaded(sink, planned, j.Uploaded[file])
		} else {
			there = w.out.Has(planned.Path, planned.Image.Size)
		}
		if !there || len(j.Terms[file]) != len(planned.Tensors) {
			misfit.Store(true)
		}
		return err
	})
	return err == nil && !misfit.Load(), err
}

// reproduces reports whether the source, as it is now, gives the bytes that a journal records.
func (w *writer) reproduces(ctx context.Context, j *journal) (bool, error) {
	if j.finished() {
		checksums, err := w.checksums(ctx)
		return maps.Equal(checksums, j.Checksums), err
	}
	var done []shard.Job
	for i, job := range w.jobs {
		if j.done(i) {
			done = append(done, job)
		}
	}
	dry := w.dry(done)
	if err := store.InOrder(func() error { return dry.begin(ctx) }, func() error { return dry.move(ctx) }); err != nil {
		return false, err
	}
	return maps.EqualFunc(dry.journal.Terms, j.Terms, slices.Equal), nil
}

// checksums returns the CRC-32 that each of the writer's files would have. It writes nothing.
func (w *writer) checksums(ctx context.Context) (map[int]uint32, error) {
	dry := w.dry(w.jobs)
	err := store.InOrder(func() error { return dry.begin(ctx) }, func() error { return dry.finish(ctx) })
	return dry.journal.Checksums, err
}

// bytes returns how much the jobs write that are done, and how much all do.
func (w *writer) bytes() (done, total int64) {
	for i, job := range w.jobs {
		if total += job.Bytes; w.journal.done(i) {
			done += job.Bytes
		}
	}
	return done, total
}

// finish does the jobs that are left, completes the files, and records their checksums.
func (w *writer) finish(ctx context.Context) error {
	if w.journal.finished() {
		return nil
	}
	if err := w.move(ctx); err != nil {
		return err
	}
	if err := w.audit.checkStorages(ctx, w.Workers); err != nil {
		return err
	}
	checksums := make(map[int]uint32, len(w.files))
	err := forEach(ctx, w.Workers, w.files, func(file int) error {
		crc, err := w.frame(file)
		w.mu.Lock()
		checksums[file] = crc
		w.mu.Unlock()
		if err != nil {
			return err
		}
		return w.out.Finish(w.name(file))
	})
	if err != nil {
		return err
	}
	w.journal.Checksums, w.journal.Unaudited, w.journal.Uploaded, w.journal.Sums = checksums, nil, nil, w.audit.sums()
	return w.save(w.journal)
}

// move runs the jobs, with a checkpoint now and then and a last one if it fails.
func (w *writer) move(ctx context.Context) error {
	defer w.audit.watch()()
	w.done, w.total = w.bytes()
	w.report(0)
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	group, workCtx := errgroup.WithContext(ctx)
	var queue dispatcher = direct{w, newSchedule(w.jobs, len(w.plan.Files), w.journal.done)}
	if sink, inParts := w.out.(store.PartSink); inParts {
		uploads := newUploader(w, sink)
		defer uploads.close()
		for range store.InFlight {
			group.Go(func() error {
				defer crash.Catch()
				return uploads.send(workCtx)
			})
		}
		queue = uploads
	}
	count, bufferSize := w.concurrency()
	for range count {
		group.Go(func() error {
			defer crash.Catch()
			return w.work(workCtx, queue, bufferSize)
		})
	}
	ended := make(chan error, 1)
	go func() {
		defer crash.Catch()
		ended <- group.Wait()
	}()

	ticks := time.NewTicker(w.checkpointEvery)
	defer ticks.Stop()
	for {
		select {
		case <-ticks.C:
			if err := w.checkpoint(ctx); err != nil {
				// After a failed sync the kernel may call lost pages clean, so nothing more is recorded.
				stop(err)
				<-ended
				return err
			}
		case err := <-ended:
			if err != nil && !errors.Is(err, errWriteBack) {
				last, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastCheckpointTime)
				_ = w.checkpoint(last) // Without it a resumed run only has more to do.
				cancel()
			}
			return err
		}
	}
}

// concurrency returns how many jobs may run at once within the memory allowed, and the most that one needs.
func (w *writer) concurrency() (count, largest int) {
	largest = 1
	for _, job := range w.jobs {
		largest = max(largest, job.Memory())
	}
	return max(1, min(w.Workers, len(w.jobs), int(w.Memory)/largest)), largest
}

func (w *writer) report(bytes int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.done += bytes; w.progress != nil {
		w.progress(w.done, w.total)
	}
}

// checkpoint records the jobs that had finished when it began, once their files are synced.
func (w *writer) checkpoint(ctx context.Context) error {
	if w.NoSync {
		return nil
	}
	w.mu.Lock()
	snapshot := &journal{Version: journalVersion, Inputs: w.inputs, Done: slices.Clone(w.journal.Done), Terms: map[int][]uint32{}}
	for file, terms := range w.journal.Terms {
		snapshot.Terms[file] = slices.Clone(terms)
	}
	snapshot.Uploaded = maps.Clone(w.journal.Uploaded)
	for file, parts := range snapshot.Uploaded {
		snapshot.Uploaded[file] = maps.Clone(parts)
	}
	dirty := slices.Sorted(maps.Keys(w.dirty))
	clear(w.dirty)
	w.mu.Unlock()
	if len(dirty) == 0 {
		return nil
	}
	snapshot.Unaudited, snapshot.Sums = w.audit.pending(), w.audit.sums()

	// A sync cannot be interrupted, so it is left behind if the run is stopped.
	synced := make(chan error, 1)
	go func() {
		defer crash.Catch()
		synced <- forEach(ctx, w.Workers, dirty, func(file int) error { return w.out.Sync(w.name(file)) })
	}()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case err := <-synced:
		if err != nil {
			return err
		}
		return w.save(snapshot)
	}
}

// frame writes all of a file that is not tensor data, and returns the checksum of the whole.
func (w *writer) frame(index int) (uint32, error) {
	file, terms := w.plan.Files[index], w.journal.Terms[index]
	size, covered := file.Image.Size, int64(0)
	var whole uint32
	sink, inParts := w.out.(store.PartSink) // It has had its frame with its parts.
	for i, t := range file.Tensors {
		whole ^= shift(terms[i], size-file.Image.Offsets[i]-t.Size())
		covered += t.Size()
	}
	for _, patch := range file.Image.Frame(tensorChecksums(file, terms)) {
		if !inParts {
			if err := w.out.WriteAt(file.Path, patch.Data, patch.Offset); err != nil {
				return 0, err
			}
		}
		whole ^= term(patch.Data, size-patch.Offset-int64(len(patch.Data)))
		covered += int64(len(patch.Data))
	}
	if covered != size {
		return 0, fmt.Errorf("%s: its tensors and frame make %d bytes, but %d were planned", file.Path, covered, size)
	}
	if whole = checksum(whole, size); inParts {
		return whole, w.checkUploaded(sink, index, whole)
	}
	return whole, nil
}

func tensorChecksums(file shard.File, terms []uint32) []uint32 {
	crcs := make([]uint32, len(file.Tensors))
	for i, t := range file.Tensors {
		crcs[i] = checksum(terms[i], t.Size())
	}
	return crcs
}

func forEach[T any](ctx context.Context, limit int, items []T, do func(T) error) error {
	return workers.Each(ctx, limit, len(items), func(i int) error { return do(items[i]) })
}

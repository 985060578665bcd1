package run

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/shard"
)

// lastCheckpointTime is how long a stopping run may spend on saving its progress.
const lastCheckpointTime = 500 * time.Millisecond

// A writer fills one part's files, and keeps that part's journal.
type writer struct {
	plan     *shard.Plan
	options  *Options
	disk     disk
	paths    map[int]string // of the part's files
	jobs     []shard.Job
	audit    *audit
	inputs   string // for the journal
	progress func(done, total int64)
	// save stores the journal.
	save func(*journal) error

	mu          sync.Mutex
	journal     *journal
	dirty       map[int]bool // files that finished jobs wrote since the last checkpoint
	done, total int64
}

// newWriter returns a writer of the wanted files.
func (r *runner) newWriter(d disk, wanted func(file int) bool) *writer {
	w := &writer{
		plan: r.plan, options: r.options, disk: d, audit: r.audit, inputs: r.inputs,
		paths: map[int]string{}, dirty: map[int]bool{}, progress: r.options.Progress,
	}
	for i, file := range r.plan.Files {
		if wanted(i) {
			w.paths[i] = filepath.Join(r.staging.path(dataName), filepath.FromSlash(file.Path))
		}
	}
	if !r.options.Sparse {
		w.jobs = r.plan.Jobs(wanted, r.identity.BandBytes)
	}
	return w
}

// dry returns a writer that works out the checksums of the given jobs, and writes nothing.
func (w *writer) dry(jobs []shard.Job) *writer {
	return &writer{
		plan: w.plan, options: w.options, disk: noDisk{}, audit: w.audit, jobs: jobs,
		paths: w.paths, dirty: map[int]bool{}, progress: w.options.Checking, save: func(*journal) error { return nil },
	}
}

func (w *writer) files() []int { return slices.Sorted(maps.Keys(w.paths)) }

// begin makes the part's files anew, at their full size. What is never written stays zero.
func (w *writer) begin(ctx context.Context) error {
	w.journal = &journal{Version: journalVersion, Inputs: w.inputs, Done: make([]byte, (len(w.jobs)+7)/8), Terms: map[int][]uint32{}}
	for file := range w.paths {
		w.journal.Terms[file] = make([]uint32, len(w.plan.Files[file].Tensors))
	}
	err := forEach(ctx, w.options.Workers, w.files(), func(file int) error {
		if err := w.disk.mkdirAll(filepath.Dir(w.paths[file])); err != nil {
			return err
		}
		return w.disk.create(w.paths[file], w.plan.Files[file].Image.Size)
	})
	if err != nil {
		return err
	}
	return forEach(ctx, w.options.Workers, w.directories(), w.disk.sync)
}

// directories lists each directory that leads to one of the part's files, up to the output's own.
func (w *writer) directories() []string {
	set := map[string]bool{}
	for file, path := range w.paths {
		for name := w.plan.Files[file].Path; name != "."; name = filepath.Dir(name) {
			path = filepath.Dir(path)
			set[path] = true
		}
	}
	return slices.Sorted(maps.Keys(set))
}

// fits reports whether a journal, and the files that it speaks of, are this part's.
func (w *writer) fits(j *journal) bool {
	if j == nil || len(j.Done) != (len(w.jobs)+7)/8 {
		return false
	}
	for file, path := range w.paths {
		planned := w.plan.Files[file]
		if !hasSize(path, planned.Image.Size) || len(j.Terms[file]) != len(planned.Tensors) {
			return false
		}
	}
	return true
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
	if err := inOrder(func() error { return dry.begin(ctx) }, func() error { return dry.move(ctx) }); err != nil {
		return false, err
	}
	return maps.EqualFunc(dry.journal.Terms, j.Terms, slices.Equal), nil
}

// checksums returns the CRC-32 that each of the writer's files would have. It writes nothing.
func (w *writer) checksums(ctx context.Context) (map[int]uint32, error) {
	dry := w.dry(w.jobs)
	err := inOrder(func() error { return dry.begin(ctx) }, func() error { return dry.finish(ctx) })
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
	if err := w.audit.checkStorages(ctx, w.options.Workers); err != nil {
		return err
	}
	checksums := make(map[int]uint32, len(w.paths))
	err := forEach(ctx, w.options.Workers, w.files(), func(file int) error {
		crc, err := w.frame(file)
		w.mu.Lock()
		checksums[file] = crc
		w.mu.Unlock()
		if err != nil {
			return err
		}
		return w.disk.sync(w.paths[file])
	})
	if err != nil {
		return err
	}
	w.journal.Checksums, w.journal.Unaudited, w.journal.Sums = checksums, nil, w.audit.sums()
	return inOrder(w.disk.closeFiles, func() error { return w.save(w.journal) })
}

// move runs the jobs, with a checkpoint now and then and a last one if it fails.
func (w *writer) move(ctx context.Context) error {
	defer w.audit.watch()()
	w.done, w.total = w.bytes()
	w.report(0)
	queue := newSchedule(w.jobs, len(w.plan.Files), w.journal.done)
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	workers, workCtx := errgroup.WithContext(ctx)
	count, bufferSize := w.workers()
	for range count {
		workers.Go(func() error {
			defer crash.Catch()
			return w.work(workCtx, queue, bufferSize)
		})
	}
	ended := make(chan error, 1)
	go func() {
		defer crash.Catch()
		ended <- workers.Wait()
	}()

	ticks := time.NewTicker(w.options.checkpointEvery)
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

// workers returns how many jobs may run at once within the memory allowed, and the most that one needs.
func (w *writer) workers() (count, largest int) {
	largest = 1
	for _, job := range w.jobs {
		largest = max(largest, job.Memory())
	}
	return max(1, min(w.options.Workers, len(w.jobs), int(w.options.Memory)/largest)), largest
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
	if w.options.NoSync {
		return nil
	}
	w.mu.Lock()
	snapshot := &journal{Version: journalVersion, Inputs: w.inputs, Done: slices.Clone(w.journal.Done), Terms: map[int][]uint32{}}
	for file, terms := range w.journal.Terms {
		snapshot.Terms[file] = slices.Clone(terms)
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
		synced <- forEach(ctx, w.options.Workers, dirty, func(file int) error { return w.disk.sync(w.paths[file]) })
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
	crcs := make([]uint32, len(file.Tensors))
	for i, t := range file.Tensors {
		crcs[i] = checksum(terms[i], t.Size())
		whole ^= shift(terms[i], size-file.Image.Offsets[i]-t.Size())
		covered += t.Size()
	}
	for _, patch := range file.Image.Frame(crcs) {
		if err := w.disk.writeAt(w.paths[index], patch.Data, patch.Offset); err != nil {
			return 0, err
		}
		whole ^= term(patch.Data, size-patch.Offset-int64(len(patch.Data)))
		covered += int64(len(patch.Data))
	}
	if covered != size {
		return 0, fmt.Errorf("%s: its tensors and frame make %d bytes, but %d were planned", file.Path, covered, size)
	}
	return checksum(whole, size), nil
}

// forEach calls do for each item, from a few goroutines, until one call fails or ctx ends.
func forEach[T any](ctx context.Context, workers int, items []T, do func(T) error) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	for _, item := range items {
		if groupCtx.Err() != nil {
			break
		}
		group.Go(func() error {
			defer crash.Catch()
			return do(item)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

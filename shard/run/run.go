// Package run owns the execution of a plan: the workers, the staging directory, the journal, and
// the sharing of a run between processes that have only a file system in common.
//
// The output grows in the staging at its final size. Jobs fill in the tensors, in any order, and
// their CRCs combine into each file's. The frames follow, everything is synced, the output is
// verified if asked, and only then does it take its name. A journal never records more than what
// has been synced, so a resumed run ends with the same bytes however the last one stopped.
package run

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/files"
	"github.com/moeckpt/moeckpt/internal/manifest"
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
	ErrExists = errkind.Errorf(fs.ErrExist, "the destination exists")
	// ErrUnfinished says that an unfinished output can be neither read nor, with these options, resumed.
	ErrUnfinished = errors.New("the output is unfinished")
	// ErrBusy says that another process is writing the destination.
	ErrBusy = errors.New("another run is writing the destination")
	// ErrSourceChanged says that the source changed during the run, or since its output was begun.
	ErrSourceChanged = files.ErrChanged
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

	Overwrite, Resume bool
	Part              Part
	Workers           int
	// Memory bounds the workers' buffers, in bytes.
	Memory int64
	NoSync bool
	// Sparse leaves holes in place of tensors.
	Sparse bool
	// Progress is told the bytes done and to do, by one goroutine at a time.
	Progress func(done, total int64)
	// Checking is Progress for files that are only read, to compare them.
	Checking func(done, total int64)
	// Warn is told of what is amiss but does not fail the run.
	Warn func(warning string)

	shared          bool // Part was given
	disk            disk
	checkpointEvery time.Duration
}

// Result says what one process did.
type Result struct {
	// Part is the process's place, which for a job array's rerun is known only from the journal.
	Part Part
	// Written counts the bytes of tensors that this process wrote.
	Written int64
	// Published is false if the output still waits for other parts, or another is publishing it.
	Published bool
	// Waiting lists the parts that have not finished.
	Waiting []int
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
	o.setDefaults()
	s := stagingFor(o.disk, dst)
	old, err := s.checkDestination(ctx, &o, o.Part)
	if err != nil {
		return nil, err
	}
	r := &runner{plan: plan, options: &o, staging: s, inputs: inputsDigest(o.Inputs), audit: newAudit(plan.Sources(), o.Inputs)}
	r.identity = identity{
		Version: journalVersion, Source: o.Source, Plan: digest(plan, o.Settings),
		Parts: o.Part.Count, FirstTask: o.Part.firstTask, BandBytes: o.bandBytes(),
	}
	if old != nil {
		if done, err := r.alreadyWritten(ctx, old); err != nil {
			return nil, err
		} else if done {
			s.sweep(o.Warn)
			return &Result{Part: o.Part, Published: true}, nil
		}
	}
	if err := s.checkSpace(plan.Size(), &o); err != nil {
		return nil, err
	}
	if r.identity.Sample, err = r.sample(ctx); err != nil {
		return nil, err
	}
	defer s.sweep(o.Warn)
	c, err := s.claim(ctx, r.identity, &o)
	if err != nil {
		return nil, errors.Join(err, o.disk.closeFiles())
	}
	defer unlock(c.lock)
	defer o.disk.closeFiles() //nolint:errcheck // a run that succeeds has already closed them
	r.identity = c.identity
	result, err := r.run(ctx, c.part)
	if err != nil {
		return nil, r.stop(ctx, err)
	}
	return result, nil
}

// CheckDestination makes the checks of dst with which Run begins, and changes nothing.
func CheckDestination(dst string, o Options) error { return DryRun(context.Background(), dst, o) }

// DryRun is CheckDestination with a context: under Overwrite it reads the earlier output.
func DryRun(ctx context.Context, dst string, o Options) error {
	o.setDefaults()
	_, err := stagingFor(o.disk, dst).checkDestination(ctx, &o, o.Part)
	return err
}

func (o *Options) setDefaults() {
	o.shared = o.Part.Count > 0
	o.Part.Count = max(o.Part.Count, 1)
	o.Workers = min(cmp.Or(o.Workers, cores.Count()), maxWorkers)
	o.Memory = cmp.Or(o.Memory, defaultMemory)
	o.checkpointEvery = cmp.Or(o.checkpointEvery, 5*time.Second)
	if o.Warn == nil {
		o.Warn = func(string) {}
	}
	if o.disk == nil {
		o.disk = &osDisk{noSync: o.NoSync}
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

type runner struct {
	plan     *shard.Plan
	options  *Options
	staging  staging
	identity identity
	inputs   string // the digest of Options.Inputs
	audit    *audit
	// resumed is set if the staging holds an earlier process's work, and written once this one's is whole.
	resumed, written bool
}

// stop keeps or gives up the staging of a run that has failed, and returns the error to report.
func (r *runner) stop(ctx context.Context, err error) error {
	// A source that changes shows up in many ways: a short read, a wrong CRC, a failed verification.
	if ctx.Err() == nil && !errors.Is(err, ErrSourceChanged) && !r.staging.spent() {
		if changed := r.checkInputs(ctx); errors.Is(changed, ErrSourceChanged) {
			err = changed
		}
	}
	var pathError *fs.PathError
	var linkError *os.LinkError
	keep := r.resumed || r.options.shared
	switch {
	case errors.Is(err, ErrSourceChanged) && !errors.Is(err, errTouched):
	case keep, r.written, errors.As(err, &pathError), errors.As(err, &linkError),
		errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded), errors.Is(err, errTouched):
		return &Stopped{r.staging.dir, err}
	}
	// The source is at fault, so trying again cannot help.
	if !keep {
		_ = r.staging.abandon() // The error that led here matters more.
	}
	return err
}

func (r *runner) run(ctx context.Context, part Part) (result *Result, err error) {
	s, result := r.staging, &Result{Part: part}
	var journals []*journal
	if r.resumed = s.publishing(); !r.resumed {
		if result.Written, err = r.writePart(ctx, part); err != nil {
			return nil, err
		}
		r.written = true
		if err := r.checkInputs(ctx); err != nil {
			return nil, err
		}
		// Each part records that it has finished before it looks at the others, so the last sees them all.
		if journals, result.Waiting, err = r.gather(ctx); err != nil || len(result.Waiting) > 0 {
			return result, err
		}
	}
	lock, err := tryLock(s.path(publishLockName))
	if errors.Is(err, errLocked) {
		return result, nil
	} else if err != nil {
		return nil, err
	}
	defer unlock(lock)
	if s.spent() {
		return result, nil // Another part has published.
	}
	if result.Published = true; s.publishing() {
		return result, s.moveIn(ctx, r.options)
	}
	return result, r.publish(ctx, journals)
}

// share returns a writer of one part's files.
func (r *runner) share(part Part) *writer {
	owner := owners(r.plan.Files, part.Count)
	return r.newWriter(r.staging.disk, func(file int) bool { return owner[file] == part.Index })
}

// writePart writes what is left of a part, whose lock the caller holds, and returns how much that was.
func (r *runner) writePart(ctx context.Context, part Part) (int64, error) {
	s, o := r.staging, r.options
	path := s.partPath(part.Index, "json")
	r.resumed = r.resumed || exists(path)
	if o.CheckSource != nil {
		if err := o.CheckSource(part); err != nil {
			return 0, err
		}
	}
	w := r.share(part)
	w.save = func(j *journal) error { return save(s.disk, path, j) }
	saved, err := loadJournal(path)
	if err != nil {
		return 0, err
	}
	if w.journal, err = r.reusable(ctx, w, saved); err != nil {
		return 0, err
	}
	if w.journal == nil {
		if err := inOrder(func() error { return s.forget(path, saved.finished()) }, func() error { return w.begin(ctx) }); err != nil {
			return 0, err
		}
	}
	done, total := w.bytes()
	return total - done, w.finish(ctx)
}

// reusable returns the journal to go on from, or nil if the part must begin again.
func (r *runner) reusable(ctx context.Context, w *writer, saved *journal) (*journal, error) {
	if !w.fits(saved) {
		return nil, nil
	}
	if saved.Inputs == r.inputs {
		r.audit.inherit(saved)
		return saved, nil
	}
	// The files have other versions, as they do after a chmod or a copy. Only their contents can tell.
	switch same, err := w.reproduces(ctx, saved); {
	case err != nil:
		return nil, err
	case same:
		saved.Version, saved.Inputs, saved.Unaudited, saved.Sums = journalVersion, r.inputs, r.audit.pending(), r.audit.sums()
		return saved, w.save(saved)
	case saved.Version == journalVersion && !r.options.startsAgain():
		return nil, r.staging.errSourceChanged()
	}
	return nil, nil
}

// gather returns the journals of all parts, or else the parts that have not written what this process would.
func (r *runner) gather(ctx context.Context) (journals []*journal, waiting []int, err error) {
	journals = make([]*journal, r.identity.Parts)
	for i := range journals {
		if journals[i], err = loadJournal(r.staging.partPath(i, "json")); err != nil {
			return nil, nil, err
		} else if !journals[i].finished() {
			waiting = append(waiting, i)
		}
	}
	for i := 0; i < len(journals) && len(waiting) == 0; i++ {
		part, same := Part{Index: i, Count: len(journals)}, true
		switch j := journals[i]; {
		case j.Inputs == r.inputs:
			r.audit.inherit(j)
		case j.Version < journalVersion:
			journals[i], err = r.takeOver(ctx, part)
			same = journals[i].finished()
		default:
			if same, err = r.share(part).reproduces(ctx, j); err == nil && !same && !r.options.startsAgain() {
				err = r.staging.errSourceChanged()
			}
		}
		if err != nil {
			return nil, nil, err
		} else if !same {
			waiting = append(waiting, i)
		}
	}
	return journals, waiting, nil
}

// takeOver confirms or redoes a part that an earlier release finished, since nobody would know to
// run it again. It returns no journal if that part's own process is at work.
func (r *runner) takeOver(ctx context.Context, part Part) (*journal, error) {
	lock, err := tryLock(r.staging.partPath(part.Index, "lock"))
	if errors.Is(err, errLocked) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer unlock(lock)
	if _, err := r.writePart(ctx, part); err != nil {
		return nil, err
	}
	return loadJournal(r.staging.partPath(part.Index, "json"))
}

// publish completes the output, has it verified, and gives it its name. The caller holds the publish lock.
func (r *runner) publish(ctx context.Context, journals []*journal) error {
	s, o := r.staging, r.options
	checksums := map[int]uint32{}
	for part, j := range journals {
		// The part may have begun again before the lock was taken.
		if now, err := loadJournal(s.partPath(part, "json")); err != nil {
			return err
		} else if !now.finished() || !maps.Equal(now.Checksums, j.Checksums) {
			return s.errBusy()
		}
		maps.Copy(checksums, j.Checksums)
	}
	// A journal says what its part wrote, not that a purge of scratch space has spared it since.
	for i, owner := range owners(r.plan.Files, len(journals)) {
		if file := r.plan.Files[i]; !hasSize(filepath.Join(s.path(dataName), file.Path), file.Image.Size) {
			return fmt.Errorf("%s has gone or changed since part %d wrote it; run that part again", file.Path, owner)
		}
	}
	data, err := encodeManifest(o.Manifest, r.plan, checksums)
	if err != nil {
		return err
	}
	return inOrder(
		func() error { return r.audit.checkFiles(ctx, o.Workers, o.Warn) },
		func() error {
			return replaceFile(s.disk, s.path(manifest.Name), filepath.Join(s.path(dataName), manifest.Name), data)
		},
		s.disk.closeFiles,
		func() error { return o.verify(s.path(dataName)) },
		func() error { return r.checkInputs(ctx) },
		func() error { return r.checkSample(ctx) },
		func() error { return s.publish(ctx, o) },
	)
}

func (o *Options) verify(dir string) error {
	if o.Verify == nil {
		return nil
	}
	return o.Verify(dir)
}

// ManifestSize returns the size of the moeckpt.json that Run adds to the plan's files.
func ManifestSize(m manifest.Manifest, plan *shard.Plan) (int64, error) {
	data, err := encodeManifest(m, plan, nil)
	return int64(len(data)), err
}

func encodeManifest(m manifest.Manifest, plan *shard.Plan, checksums map[int]uint32) ([]byte, error) {
	for i, file := range plan.Files {
		m.Files = append(m.Files, manifest.File{Path: file.Path, Size: file.Image.Size, CRC32: manifest.Checksum(checksums[i])})
	}
	return m.Encode()
}

// digest identifies a plan by its settings and by the name, type, shape and place of all that it writes.
func digest(plan *shard.Plan, settings string) string {
	hash := sha256.New()
	record := []byte(settings)
	for _, file := range plan.Files {
		record = fmt.Appendf(record, "\x00%s\x00%d", file.Path, file.Image.Size)
		for i, t := range file.Tensors {
			record = append(append(append(record, 0), t.Name...), 0, byte(t.DType))
			record = binary.AppendVarint(record, file.Image.Offsets[i])
			for _, size := range t.Shape {
				record = binary.AppendVarint(record, int64(size))
			}
		}
		hash.Write(record)
		record = record[:0]
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}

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
	"os"
	"path/filepath"
	"time"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/shard"
)

const (
	defaultMemory = 416 << 20
	// maxWorkers keeps the files in use at once, with those that the pools hold, under 256.
	maxWorkers = 64
)

// Options says how to run a plan. The zero value writes a new directory with all cores.
type Options struct {
	// Manifest is written as moeckpt.json, with the files and their checksums filled in.
	Manifest manifest.Manifest
	// Source identifies the state of the source's files, and Settings all choices that the plan's
	// headers do not show. A run is resumed or joined only if both are unchanged.
	Source, Settings string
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
	defer o.disk.closeFiles() //nolint:errcheck // a run that succeeds has already closed them
	s := stagingFor(o.disk, filepath.Clean(dst))
	r := &runner{plan: plan, options: &o, staging: s, want: identity{
		Version: journalVersion, Source: o.Source, Plan: digest(plan, o.Settings),
		Parts: o.Part.Count, FirstTask: o.Part.firstTask, BandBytes: o.bandBytes(),
	}}
	if old, err := s.checkDestination(&o); err != nil {
		return nil, err
	} else if old != nil && !o.Overwrite {
		return r.confirm(ctx, old)
	}
	if err := s.checkSpace(plan.Size(), &o); err != nil {
		return nil, err
	}
	c, err := s.claim(ctx, r.want, &o)
	if err != nil {
		return nil, err
	}
	defer c.lock.Close()
	result, err := r.run(ctx, c)
	if err != nil && !r.keepsStaging(err) {
		_ = s.remove() // The error that led here matters more.
		return nil, err
	} else if err != nil {
		return nil, &Stopped{s.dir, err}
	}
	return result, nil
}

// CheckDestination makes the checks of dst with which Run begins, and changes nothing.
func CheckDestination(dst string, o Options) error {
	o.setDefaults()
	_, err := stagingFor(o.disk, filepath.Clean(dst)).checkDestination(&o)
	return err
}

func (o *Options) setDefaults() {
	o.shared = o.Part.Count > 0
	o.Part.Count = max(o.Part.Count, 1)
	o.Workers = min(cmp.Or(o.Workers, cores.Count()), maxWorkers)
	o.Memory = cmp.Or(o.Memory, defaultMemory)
	o.checkpointEvery = cmp.Or(o.checkpointEvery, 5*time.Second)
	if o.disk == nil {
		o.disk = &osDisk{noSync: o.NoSync}
	}
}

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
	plan    *shard.Plan
	options *Options
	staging staging
	want    identity
	// valuable is set once the staging holds work that should outlive any error.
	valuable bool
}

// keepsStaging reports whether trying again could help. It cannot if the source is at fault.
func (r *runner) keepsStaging(err error) bool {
	var pathError *fs.PathError
	var linkError *os.LinkError
	return r.valuable || r.options.shared || errors.As(err, &pathError) || errors.As(err, &linkError) ||
		errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}

func (r *runner) run(ctx context.Context, c *claim) (*Result, error) {
	s, result := r.staging, &Result{Part: c.part}
	if r.valuable = s.publishing(); !r.valuable {
		var err error
		if result.Written, err = r.writePart(ctx, c); err != nil {
			return nil, err
		}
	}
	r.valuable = true

	// Each part records that it has finished before it looks at the others, so the last sees them all.
	checksums := map[int]uint32{}
	for part := range c.Parts {
		j, err := load[journal](s.partPath(part, "json"))
		if err != nil {
			return nil, err
		}
		if !j.finished() {
			result.Waiting = append(result.Waiting, part)
			continue
		}
		for file, crc := range j.Checksums {
			checksums[file] = crc
		}
	}
	if len(result.Waiting) > 0 {
		if !exists(s.path(identityName)) {
			result.Waiting = nil // Another part has published, and is removing the journals.
		}
		return result, nil
	}
	lock, err := tryLock(s.path(publishLockName))
	if err == nil {
		defer lock.Close()
	}
	if errors.Is(err, errLocked) || !exists(s.path(identityName)) {
		return result, nil
	} else if err != nil {
		return nil, err
	}
	result.Published = true
	return result, r.publish(checksums, c.Parts)
}

func (r *runner) writePart(ctx context.Context, c *claim) (int64, error) {
	s, o := r.staging, r.options
	path := s.partPath(c.part.Index, "json")
	r.valuable = exists(path)
	if o.CheckSource != nil {
		if err := o.CheckSource(c.part); err != nil {
			return 0, err
		}
	}
	w := newWriter(r.plan, o, s.disk, s.path(dataName), c.part, c.BandBytes)
	w.save = func(j *journal) error { return save(s.disk, path, j) }
	saved, err := load[journal](path)
	if err != nil {
		return 0, err
	}
	if r.valuable = w.resume(saved); !r.valuable {
		// The old journal must be gone before its files are emptied.
		err = inOrder(
			func() error { return s.disk.removeAll(path) },
			func() error { return s.disk.sync(s.dir) },
			func() error { return w.begin(ctx) },
		)
		if err != nil {
			return 0, err
		}
	}
	left := w.total - w.done
	return left, w.finish(ctx)
}

func (r *runner) publish(checksums map[int]uint32, parts int) error {
	s, m := r.staging, r.options.Manifest
	if s.publishing() {
		return s.moveIn(m.Marker)
	}
	// A journal says what its part wrote, not that a purge of scratch space has spared it since.
	for i, owner := range owners(r.plan.Files, parts) {
		if file := r.plan.Files[i]; !hasSize(filepath.Join(s.path(dataName), file.Path), file.Image.Size) {
			return fmt.Errorf("%s has gone or changed since part %d wrote it; run that part again", file.Path, owner)
		}
	}
	data, err := encodeManifest(m, r.plan, checksums)
	if err != nil {
		return err
	}
	if err := replaceFile(s.disk, s.path(manifest.Name), filepath.Join(s.path(dataName), manifest.Name), data); err != nil {
		return err
	}
	if err := s.disk.closeFiles(); err != nil {
		return err
	}
	if r.options.Verify != nil {
		if err := r.options.Verify(s.path(dataName)); err != nil {
			return err
		}
	}
	return s.publish(m.Marker, r.options.Overwrite)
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

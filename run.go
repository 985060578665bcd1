package moeckpt

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/units"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/shard/run"
)

// The kinds of refusal that a program may want to handle, for errors.Is. A path that does not exist
// is fs.ErrNotExist.
var (
	// ErrExists says that the destination holds something that may not be replaced. It is also fs.ErrExist.
	ErrExists = run.ErrExists
	// ErrUnfinished says that an unfinished output can be neither read nor, with these options, resumed.
	ErrUnfinished = run.ErrUnfinished
	// ErrBusy says that another process is writing the destination.
	ErrBusy = run.ErrBusy
	// ErrSourceChanged says that the source changed during the run, or since its output was begun.
	ErrSourceChanged = run.ErrSourceChanged
)

// RunOptions say how an output is written. None of them changes its bytes.
type RunOptions struct {
	// DryRun plans, and writes nothing.
	DryRun bool
	// Overwrite replaces an unfinished output or, once the new one is whole, an unchanged earlier one.
	Overwrite bool
	// Resume goes on with an unfinished output.
	Resume bool
	// Part is "I/N" or "auto", for one of several processes that share the work.
	Part string
	// Jobs is the number of threads; 0 is one for each core.
	Jobs int
	// MaxMemory bounds the memory of the process, in bytes; 0 leaves it to the defaults.
	MaxMemory int64
	// NoSync does not wait for the disk. Nothing is then durable, so a resumed part starts again.
	NoSync   bool
	Progress Progress
}

func (o RunOptions) resolve() (run.Options, error) {
	resolved := run.Options{
		Overwrite: o.Overwrite, Resume: o.Resume, Workers: o.Jobs, Memory: o.MaxMemory, NoSync: o.NoSync,
		Progress: o.Progress.of("writing"), Checking: o.Progress.of("checking"),
	}
	err := checkLimits(o.Jobs, o.MaxMemory)
	if err == nil && o.Part != "" {
		resolved.Part, err = run.ParsePart(o.Part, os.Getenv)
	}
	return resolved, err
}

func checkLimits(jobs int, memory int64) error {
	const maxJobs = 4096
	switch {
	case jobs < 0 || jobs > maxJobs:
		return fmt.Errorf("--jobs %d: want 1 to %d", jobs, maxJobs)
	case memory < 0:
		return fmt.Errorf("--max-memory %d: want a positive size", memory)
	}
	return nil
}

// bufferBudget returns how much of a limit on the whole process is left for buffers.
func bufferBudget(limit int64) (int64, error) {
	const program = 34 << 20 // code, stacks and the runtime's own
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	// Buffers get a quarter. The jobs and the collector's slack add about half to the headers and the plan.
	if needed := (program + int64(stats.HeapAlloc)*3/2) * 4 / 3; limit < needed {
		return 0, fmt.Errorf("--max-memory %s is too little for this checkpoint; it needs %s", units.Bytes(limit), units.Bytes(needed))
	}
	return limit / 4, nil
}

// write runs a plan, or only checks that it could be run, and records the outcome.
func (s *Summary) write(ctx context.Context, plan *shard.Plan, o run.Options, dryRun bool) (err error) {
	manifestSize, err := run.ManifestSize(o.Manifest, plan)
	if err != nil {
		return err
	}
	for _, file := range plan.Files {
		s.Files = append(s.Files, FileSize{file.Path, file.Image.Size})
	}
	s.GPUs = s.Destination.Grid.GPUs()
	s.Files, s.Bytes = append(s.Files, FileSize{manifest.Name, manifestSize}), plan.Size()+manifestSize
	// Programs that read the JSON should find lists, not nulls.
	s.Carried, s.Omitted, s.Warnings = orEmpty(s.Carried), orEmpty(s.Omitted), orEmpty(s.Warnings)
	if o.Memory > 0 {
		if o.Memory, err = bufferBudget(o.Memory); err != nil {
			return err
		}
	}
	if s.DryRun = dryRun; dryRun {
		if o.Clone {
			s.Shared = plan.Cloneable()
		}
		return run.DryRun(ctx, s.Destination.Path, o)
	}

	warn := o.Warn
	o.Warn = func(warning string) {
		if s.Warnings = append(s.Warnings, warning); warn != nil {
			warn(warning)
		}
	}
	start := time.Now()
	stopClock := sync.OnceFunc(func() { s.Seconds = time.Since(start).Seconds() })
	if verifyOutput := o.Verify; verifyOutput != nil {
		waiting := o.Shares.Waiting
		o.Verify = func(dir string) error {
			stopClock()
			return verifyOutput(dir)
		}
		o.Shares.Waiting = func(done, total int64) {
			stopClock()
			waiting(done, total)
		}
	}
	result, err := run.Run(ctx, plan, s.Destination.Path, o)
	if err != nil {
		return err
	}
	stopClock()
	s.Written, s.Published, s.Waiting = result.Written, result.Published, result.Waiting
	s.Shared, s.Verified, s.Verifying = result.Shared, result.Verified, result.Verifying
	if o.Part.Count > 0 {
		s.Part = fmt.Sprintf("%d/%d", result.Part.Index, result.Part.Count)
	}
	return nil
}

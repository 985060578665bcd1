package moeckpt

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/units"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/shard/run"
	"github.com/moeckpt/moeckpt/verify"
)

// RunOptions say how an output is written. None of them changes its bytes.
type RunOptions struct {
	// DryRun plans, and writes nothing.
	DryRun bool
	// Overwrite replaces an earlier output, once the new one is whole, or an unfinished one.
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
		Overwrite: o.Overwrite, Resume: o.Resume, Workers: o.Jobs, Memory: o.MaxMemory, NoSync: o.NoSync, Progress: o.Progress.of("writing"),
	}
	var err error
	if o.Jobs < 0 || o.MaxMemory < 0 {
		err = fmt.Errorf("--jobs and --max-memory cannot be negative")
	} else if o.Part != "" {
		resolved.Part, err = run.ParsePart(o.Part, os.Getenv)
	}
	return resolved, err
}

// bufferBudget returns how much of a limit on the whole process is left for buffers.
func bufferBudget(limit int64) (int64, error) {
	const (
		program    = 16 << 20 // code, stacks and the runtime's own
		minBuffers = 8 << 20
	)
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	// The jobs and the collector's slack are about half as much again as the headers and the plan.
	needed := program + int64(stats.HeapAlloc)*3/2
	if limit < needed+2*minBuffers {
		return 0, fmt.Errorf("--max-memory %s is too little for this checkpoint; it needs %s", units.Bytes(limit), units.Bytes(needed+2*minBuffers))
	}
	return (limit - needed) / 2, nil
}

// Summary says what was written or, in a dry run, what would be.
type Summary struct {
	// Source is nil for Synth.
	Source      *Description `json:"source,omitempty"`
	Destination Description  `json:"destination"`
	// Files and Bytes cover the whole output, whichever part this process wrote.
	Files []FileSize `json:"files"`
	Bytes int64      `json:"bytes"`
	// Carried names the tensors that lie outside the architecture and were kept as they are.
	Carried []string `json:"carried"`
	// Omitted lists all that the source stores and the output does not.
	Omitted []layouts.Omission `json:"omitted"`
	// Rules says which rule of a rule file took each tensor.
	Rules    map[string]string `json:"rules,omitempty"`
	Edits    []string          `json:"edits,omitempty"`
	Warnings []string          `json:"warnings"`

	DryRun bool `json:"dry_run"`
	// Written counts the bytes of tensors that this process wrote, in Seconds.
	Written int64   `json:"written"`
	Seconds float64 `json:"seconds"`
	// Part is "I/N" if the run is shared. Waiting lists the parts that have not finished.
	Part    string `json:"part,omitempty"`
	Waiting []int  `json:"waiting,omitempty"`
	// Published says that the destination is complete.
	Published    bool           `json:"published"`
	Verification *verify.Report `json:"verification,omitempty"`
}

// Description says where a checkpoint is and what form it has.
type Description struct {
	Path   string `json:"path"`
	Layout string `json:"layout"`
	// Family is the model_type, if it is known.
	Family  string          `json:"family,omitempty"`
	Grid    layouts.Grid    `json:"grid"`
	Dialect layouts.Dialect `json:"dialect"`
}

// FileSize is one file of an output.
type FileSize struct {
	Path string `json:"path"`
	Size int64  `json:"size"`
}

func (c *Checkpoint) describe() Description {
	d := Description{Path: c.Path, Layout: c.Layout, Grid: c.Grid, Dialect: c.Dialect}
	if c.Model.Config != nil {
		d.Family = c.Model.Config.Family()
	}
	return d
}

func (c *conversion) summarise(dst string) *Summary {
	source := c.source.describe()
	s := &Summary{
		Source:      &source,
		Destination: Description{dst, c.target.Name(), source.Family, c.output.Grid, c.output.Dialect},
		Carried:     c.output.Aside,
		Omitted:     slices.Concat(c.source.Omitted, c.model.dropped),
		Rules:       c.output.Rules,
		Edits:       c.model.notes,
		Warnings:    distinct(slices.Concat(c.source.Warnings, c.model.lossy, c.output.Warnings)),
	}
	if c.model.Spec != nil {
		s.Carried = c.model.Carried
	}
	return s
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
	s.Files, s.Bytes = append(s.Files, FileSize{manifest.Name, manifestSize}), plan.Size()+manifestSize
	// Programs that read the JSON should find lists, not nulls.
	s.Carried, s.Omitted, s.Warnings = orEmpty(s.Carried), orEmpty(s.Omitted), orEmpty(s.Warnings)
	if o.Memory > 0 {
		if o.Memory, err = bufferBudget(o.Memory); err != nil {
			return err
		}
	}
	if s.DryRun = dryRun; dryRun {
		return run.CheckDestination(s.Destination.Path, o)
	}

	start := time.Now()
	if verifyOutput := o.Verify; verifyOutput != nil {
		o.Verify = func(dir string) error {
			s.Seconds = time.Since(start).Seconds()
			return verifyOutput(dir)
		}
	}
	result, err := run.Run(ctx, plan, s.Destination.Path, o)
	if err != nil {
		return err
	}
	if s.Seconds == 0 {
		s.Seconds = time.Since(start).Seconds()
	}
	s.Written, s.Published, s.Waiting = result.Written, result.Published, result.Waiting
	if o.Part.Count > 0 {
		s.Part = fmt.Sprintf("%d/%d", result.Part.Index, result.Part.Count)
	}
	return nil
}

// distinct keeps the first of each text.
func distinct(texts []string) (kept []string) {
	for _, text := range texts {
		if !slices.Contains(kept, text) {
			kept = append(kept, text)
		}
	}
	return kept
}

func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}

// Check compares an output of moeckpt with the sizes and checksums that its moeckpt.json records.
// It finds a flipped bit or a missing file after a copy. progress may be nil.
func Check(ctx context.Context, dir string, progress Progress) (*run.Checked, error) {
	if run.Unfinished(dir) {
		return nil, errUnfinished(dir)
	}
	return run.Check(ctx, dir, progress.of("checking"))
}

func errUnfinished(path string) error {
	return fmt.Errorf("%s is an unfinished output of moeckpt; repeat its conversion with --resume", path)
}

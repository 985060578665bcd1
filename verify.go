package moeckpt

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"

	"github.com/moeckpt/moeckpt/internal/engine/device"
	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/shard/run"
	"github.com/moeckpt/moeckpt/verify"
)

// VerifyOptions say what to check, and where. The zero value runs every check that the checkpoints
// allow, on a GPU if there is one.
type VerifyOptions struct {
	// OpenOptions apply to both checkpoints; From and its Set only to those that look like that layout.
	OpenOptions
	Checks []verify.Check
	// WithOptimizer compares the training state too, which both checkpoints must hold.
	WithOptimizer bool
	// Quantized says that b is a cast or quantised copy of a, as in verify.Options.
	Quantized bool
	// Device is "auto" (the default), "cpu", "cuda" or "cuda:N".
	Device string
	// Part is "I/N" or "auto", to check only that share of the layers.
	Part string
	// These have the meanings of their namesakes in verify.Options.
	Tokens       int
	Seed         uint64
	Tolerance    float64
	Expect, Dump string
	Jobs         int
	MaxMemory    int64
	Progress     Progress
}

// Diff compares the logical parameters of two checkpoints exactly, every replica included.
// A difference is no error: see the report's OK.
func Diff(ctx context.Context, a, b string, o OpenOptions) (*verify.Report, error) {
	return Verify(ctx, a, b, VerifyOptions{OpenOptions: o, Checks: []verify.Check{verify.CheckTensors}})
}

// Verify compares two checkpoints, each run as its own framework would run it. If b is empty, a is
// checked alone or against o.Expect. A difference is no error: see the report's OK.
func Verify(ctx context.Context, a, b string, o VerifyOptions) (*verify.Report, error) {
	choice, err := device.Parse(o.Device)
	if err = cmp.Or(err, checkLimits(o.Jobs, o.MaxMemory)); err != nil {
		return nil, err
	}
	options := verify.Options{
		Checks: o.Checks, Tokens: o.Tokens, Seed: o.Seed, Tolerance: o.Tolerance, Expect: o.Expect, Dump: o.Dump, Quantized: o.Quantized,
		Jobs: o.Jobs, MaxMemory: o.MaxMemory, Progress: o.Progress.ofChecks(),
	}
	if o.Part != "" {
		part, err := run.ParsePart(o.Part, os.Getenv)
		if err != nil {
			return nil, err
		} else if part.HasGaps() { // All tasks could pass, though some shares were never checked.
			return nil, errors.New("--part auto: a job array must have consecutive tasks, such as --array=0-7; to check only some shares, give --part I/N")
		}
		options.Part = verify.Part{Index: part.Index, Count: part.Count}
	}
	if onlyTensors(o.Checks) {
		return verifyPaths(ctx, a, b, o, options)
	}
	// A GPU starts while the checkpoints are opened. If it cannot, that is stopped.
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	on := choice.Start(o.Jobs, stop)
	defer on.Close()
	options.Device = on.Wait
	report, err := verifyPaths(ctx, a, b, o, options)
	if _, err := on.Wait(); err != nil {
		return nil, err
	}
	on.WarnOfFallback(report)
	return report, err
}

func onlyTensors(checks []verify.Check) bool {
	return len(checks) > 0 && !slices.ContainsFunc(checks, func(c verify.Check) bool { return c != verify.CheckTensors })
}

func verifyPaths(ctx context.Context, a, b string, o VerifyOptions, options verify.Options) (*verify.Report, error) {
	pair, err := source.OpenPair(ctx, a, b, source.Options(o.OpenOptions))
	if err != nil {
		return nil, err
	}
	defer pair.Close()
	if o.WithOptimizer {
		if err := pair.ReadTraining(ctx); err != nil {
			return nil, err
		}
	}
	var subjects [2]*verify.Subject
	var warnings []string
	for i, c := range pair {
		subjects[i] = c.Subject()
		subjects[i].Training = c.Training
		for _, warning := range c.Warnings {
			warnings = append(warnings, c.Path+": "+warning)
		}
	}
	report, err := verify.Run(ctx, subjects[0], subjects[1], options)
	if err != nil {
		return nil, err
	}
	report.Warnings = distinct(append(warnings, report.Warnings...))
	return report, nil
}

func (p Progress) ofChecks() func(verify.Check, int64, int64) {
	if p == nil {
		return nil
	}
	return func(check verify.Check, done, total int64) { p("verifying "+string(check), done, total) }
}

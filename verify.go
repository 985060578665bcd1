package moeckpt

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/verify"
)

// VerifyOptions say what to check, and where. The zero value runs every check that the checkpoints
// allow, on a GPU if there is one.
type VerifyOptions struct {
	// OpenOptions apply to both checkpoints; From and its Set only to those that look like that layout.
	OpenOptions
	Checks []verify.Check
	// Device is "auto" (the default), "cpu", "cuda" or "cuda:N".
	Device string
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
	choice, err := parseDevice(o.Device)
	if err = cmp.Or(err, checkLimits(o.Jobs, o.MaxMemory)); err != nil {
		return nil, err
	}
	options := verify.Options{
		Checks: o.Checks, Tokens: o.Tokens, Seed: o.Seed, Tolerance: o.Tolerance, Expect: o.Expect, Dump: o.Dump,
		Jobs: o.Jobs, MaxMemory: o.MaxMemory, Progress: o.Progress.ofChecks(),
	}
	if onlyTensors(o.Checks) {
		return verifyPaths(ctx, a, b, o.OpenOptions, options)
	}
	// A GPU starts while the tensors are compared. If it cannot, that is stopped.
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	options.Device = sync.OnceValues(func() (kernels.Device, error) { return choice.open(o.Jobs) })
	go func() {
		defer crash.Catch()
		if _, err := options.Device(); err != nil {
			stop()
		}
	}()
	report, err := verifyPaths(ctx, a, b, o.OpenOptions, options)
	device, deviceErr := options.Device()
	if deviceErr != nil {
		return nil, deviceErr
	}
	device.Close()
	warnOfFallback(report, device)
	return report, err
}

func onlyTensors(checks []verify.Check) bool {
	return len(checks) > 0 && !slices.ContainsFunc(checks, func(c verify.Check) bool { return c != verify.CheckTensors })
}

func verifyPaths(ctx context.Context, a, b string, o OpenOptions, options verify.Options) (*verify.Report, error) {
	pair, err := openPair(ctx, a, b, o)
	defer pair.close()
	if err != nil {
		return nil, err
	}
	return pair.verify(ctx, options)
}

func (p Progress) ofChecks() func(verify.Check, int64, int64) {
	if p == nil {
		return nil
	}
	return func(check verify.Check, done, total int64) { p("verifying "+string(check), done, total) }
}

func (p pair) verify(ctx context.Context, o verify.Options) (*verify.Report, error) {
	var subjects [2]*verify.Subject
	var warnings []string
	for i, c := range p {
		subjects[i] = c.subject()
		for _, warning := range c.Warnings {
			warnings = append(warnings, c.Path+": "+warning)
		}
	}
	report, err := verify.Run(ctx, subjects[0], subjects[1], o)
	if err != nil {
		return nil, err
	}
	report.Warnings = distinct(append(warnings, report.Warnings...))
	return report, nil
}

func (c *Checkpoint) subject() *verify.Subject {
	return &verify.Subject{Name: c.Path, Model: c.Model, Ranks: c.Ranks, Modules: c.Modules, StateDict: c.stateDict}
}

// verify holds the staged output in dir against the source, with the edits that were asked for.
func (c *conversion) verify(ctx context.Context, dir, dst string, device kernels.Device) (*verify.Report, error) {
	o := c.options
	output, err := open(ctx, dir, OpenOptions{}, c.target.Traits().Plain)
	if err != nil {
		return nil, fmt.Errorf("the output cannot be read back: %w", err)
	}
	defer output.Close()
	a, b := c.source.subject(), output.subject()
	a.Edited, b.Name = c.model.Model, dst
	if c.target.Traits().Plain {
		a.Model, a.Ranks = c.model.Model, nil
	}
	options := verify.Options{
		Device: func() (kernels.Device, error) { return device, nil },
		Cast:   c.model.roundedTo, AllowRerouting: len(c.model.lossy) > 0 || c.output.Lossy,
		Jobs: o.Jobs, MaxMemory: o.MaxMemory, Progress: o.Progress.ofChecks(),
	}
	report, err := verify.Run(ctx, a, b, options)
	if err != nil {
		return nil, err
	}
	warnOfFallback(report, device)
	if len(report.Findings) == 1 && report.Findings[0].NotFinite {
		return report, notFiniteError{report.Findings[0]}
	}
	return report, nil
}

// notFiniteError is the ErrDifferent of a conversion whose source cannot be run, and so cannot be compared.
type notFiniteError struct{ verify.Finding }

func (notFiniteError) Is(target error) bool { return target == ErrDifferent }

func (e notFiniteError) Error() string {
	if e.Tensor == "" {
		return "the output cannot be verified: the source computes NaN or infinity in " + e.Place()
	}
	return fmt.Sprintf("the output cannot be verified: the source holds NaN or infinity, in %s: %s", e.File, e.Tensor)
}

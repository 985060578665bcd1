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
	if err = cmp.Or(err, checkLimits(o.Jobs, o.MaxMemory), checkDump(o.Dump)); err != nil {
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
	if err := p.addModules(ctx, report, o); err != nil {
		return nil, err
	}
	return report, nil
}

// addModules runs the modules of the rule-file checkpoints that were given a Spec. The forward pass
// sees only their merged weights, in which a wrong split does not show.
func (p pair) addModules(ctx context.Context, report *verify.Report, o verify.Options) error {
	var stateDicts []*verify.Subject
	for _, c := range p {
		if c.stateDict != nil {
			stateDicts = append(stateDicts, c.stateDict)
		}
	}
	if len(stateDicts) == 0 || onlyTensors(o.Checks) {
		return nil
	}
	modules, err := verify.Run(ctx, stateDicts[0], append(stateDicts, nil)[1], verify.Options{
		Checks: []verify.Check{verify.CheckMoE}, // On a state dict, any forward check means its modules.
		Tokens: o.Tokens, Seed: o.Seed, Tolerance: o.Tolerance, Jobs: o.Jobs,
	})
	if err != nil {
		return err
	}
	report.Passed, report.Modules = report.Passed && modules.Passed, modules.Modules
	report.Checks, report.Findings = append(report.Checks, modules.Checks...), append(report.Findings, modules.Findings...)
	return nil
}

func (c *Checkpoint) subject() *verify.Subject {
	return &verify.Subject{Name: c.Path, Model: c.Model, Ranks: c.Ranks, Modules: c.Modules}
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
	if err == nil {
		err = pair{c.source}.addModules(ctx, report, options)
	}
	return report, err
}

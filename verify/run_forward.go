package verify

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/forward"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

// prepareForward comes before any check, so that a wrong path or too little memory does not cost a long run.
func (r *run) prepareForward(context.Context) (err error) {
	r.pass = forward.Options{
		Pair: r.models.Pair, Share: r.models.Share, MoE: r.runs(CheckMoE), Logits: r.runs(CheckLogits),
		Rounded: r.Cast != 0, AllowRerouting: r.AllowRerouting, Limits: forward.LimitsFor(r.Tolerance, r.Cast, r.subjects[0].Model.Spec),
		Seed: r.Seed, Record: r.Dump != "", Jobs: r.readers, CompareJobs: r.models.Jobs, Log: &r.log,
	}
	if r.Quantized && r.Cast == tensor.F8E4M3 {
		r.pass.Quantised, r.pass.Limits = true, r.pass.Limits.OfQuantised(r.Tolerance)
	}
	if r.noDrift {
		r.pass.Limits.Logits = 0
	}
	if r.Dump != "" {
		if _, err := recording.CheckDestination(r.Dump, r.pass.Pair); err != nil {
			return err
		}
	}
	if r.Expect != "" && r.runsForward() {
		if r.pass.Expect, err = recording.Read(r.Expect); err != nil {
			return err
		}
		if logits := r.report.result(CheckLogits); !r.pass.Logits && len(r.pass.Expect.MoE) == 0 {
			logits = cmp.Or(logits, &CheckResult{Summary: "--checks leaves it out"})
			return fmt.Errorf("%s: it has only logits, and the logits check does not run: %s", r.Expect, logits.Summary)
		}
	}
	return r.pass.Fit(r.Tokens, r.weightLimit, r.MaxMemory)
}

func (r *run) checkForward(ctx context.Context) error {
	checks := slices.DeleteFunc([]Check{CheckMoE, CheckLogits}, func(check Check) bool { return !r.runs(check) })
	if len(checks) == 0 {
		return nil
	}
	if a, b := r.pass.A, r.pass.B; b != nil && !forward.SideBySide(a.Model.Spec, b.Model.Spec) {
		for _, check := range checks {
			r.report.result(check).Summary = "not run"
			r.log.Add(outcome.Finding{Check: string(check), Block: "config", Message: "the architectures differ too much to be run side by side", Cause: outcome.CauseConfig})
		}
		return nil
	}
	device, err := r.Device()
	if err != nil {
		return err
	}
	r.pass.Progress = func(done, total int64) { r.Progress(checks[len(checks)-1], done, total) }
	result, err := forward.Run(ctx, device, r.pass)
	if err != nil {
		return err
	}
	for _, check := range checks {
		if result.Stopped {
			r.report.result(check).Status = Stopped
		}
	}
	r.dump, r.report.Forward = result.Recording, &Forward{
		Device: device.Name(), Tokens: r.pass.Tokens, Seed: r.Seed, Tolerance: r.pass.Limits.Block, Lossy: r.AllowRerouting,
		Outer: lists.Map(result.Outer, exportBlock), Layers: append([]LayerResult{}, lists.Map(result.Layers, exportLayer)...), Routing: Routing(result.Routing),
		Padding: lists.Map(result.Padding, exportPadding), Unexercised: result.Unexercised, MoEBlocks: result.MoEBlocks, Experts: result.Experts,
	}
	return nil
}

// writeDump comes after every check, so that a run which failed never replaces a baseline.
func (r *run) writeDump() error {
	if r.Dump == "" {
		return nil
	}
	replaces, err := recording.CheckDestination(r.Dump, r.pass.Pair)
	switch {
	case err != nil:
		return err
	case r.dump == nil || replaces && len(r.log.Findings) > 0:
		r.log.Warnf("--dump %s was not written, because a check failed", r.Dump)
		return nil
	}
	return r.dump.Write(r.Dump)
}

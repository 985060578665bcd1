package verify

import (
	"context"

	"github.com/moeckpt/moeckpt/verify/internal/forward"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

func (r *run) beginTensors(ctx context.Context) (err error) {
	if err = r.models.Align(ctx, r.runsForward()); err == nil && r.runs(CheckTensors) {
		r.pass.Tensors, err = r.models.BeginTensors(ctx, r.runsForward(), func(done, total int64) { r.Progress(CheckTensors, done, total) })
	}
	return err
}

func (r *run) finishTensors(ctx context.Context) error {
	if r.pass.Tensors == nil {
		return nil
	}
	totals, err := r.pass.Tensors.Finish(ctx)
	r.report.Tensors = new(TensorTotals(totals))
	if rounding := r.models.Rounding; r.Quantized {
		r.report.Rounding = &Rounding{rounding.Tensors, Measure(rounding.Error), rounding.Worst, Measure(rounding.WorstError), Measure(rounding.Norm)}
	}
	return err
}

// checkSettings fails the check that depends on a setting which differs, whether or not a forward pass ran:
// a short input need not show a window or a stretched RoPE. It only warns if that check was not asked for.
func (r *run) checkSettings() {
	if r.models.B == nil {
		return
	}
	for _, d := range r.models.Settings(forward.CheckRopes) {
		finding := outcome.Finding{Check: outcome.Config, Block: "config", Message: "in " + r.report.B + ", " + d.Text, Cause: outcome.CauseConfig}
		switch {
		case d.OfMoE && r.AllowRerouting, !r.asked(CheckLogits) && (!d.OfMoE || !r.asked(CheckMoE)):
			r.log.Warnf("%s: %s", finding.Cause, finding.Message)
			continue
		case d.OfMoE && r.runs(CheckMoE):
			finding.Check = outcome.MoE
		case r.runs(CheckLogits):
			finding.Check = outcome.Logits
		case !r.runs(checkConfig):
			r.report.Checks = append(r.report.Checks, CheckResult{Check: checkConfig, Summary: "the settings differ"})
		}
		r.log.Add(finding)
	}
}

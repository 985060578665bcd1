package verify

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// summarise writes the Summary of each check that has measured something. It needs nothing but the report,
// so that merged shares read like one run. compared says that the MoE blocks were held against something.
func (r *Report) summarise(compared bool) {
	say := func(check Check, summary string) {
		if result := r.result(check); result != nil && result.Status != Skipped {
			result.Summary = summary
		}
	}
	if r.Tensors != nil {
		say(CheckTensors, r.tensorsSummary())
	}
	if r.Optimizer != nil {
		say(CheckOptimizer, r.optimizerSummary())
	}
	if r.Forward != nil {
		say(CheckMoE, r.Forward.moeSummary(compared))
		say(CheckLogits, r.Forward.logitsSummary())
	}
	// Only in the head does a NaN leave the MoE blocks whole.
	if i := slices.IndexFunc(r.Findings, func(f Finding) bool { return f.NotFinite && f.Block != outcome.Head }); i >= 0 {
		where := fmt.Sprintf("NaN or infinity in %s, at %s", r.A, r.Findings[i].Place())
		say(CheckMoE, where)
		say(CheckLogits, where)
	}
	say(checkModules, r.modulesSummary())
}

func (r *Report) tensorsSummary() string {
	summary := fmt.Sprintf("%s compared, %d different", display.Count(r.Tensors.Replicas, "replica"), r.Tensors.Different)
	if r.B != "" {
		summary = display.Count(r.Tensors.Compared, "tensor") + " and " + summary
	}
	if r.Rounding != nil {
		summary += " beyond rounding"
	}
	return summary
}

func (r *Report) optimizerSummary() string {
	totals := r.Optimizer
	summary := display.Count(totals.Replicas, "replica") + " compared"
	if r.B != "" {
		summary = fmt.Sprintf("%s, %s and %s", display.Count(totals.Compared, "tensor"), display.Count(totals.Counters, "counter"), summary)
	}
	if totals.Masters > 0 {
		summary += fmt.Sprintf(", %s held to the weights", display.Count(totals.Masters, "master"))
	}
	return fmt.Sprintf("%s, %d different", summary, totals.Different)
}

func (f *Forward) moeSummary(compared bool) string {
	var worst Measure
	for _, layer := range f.Layers {
		for _, err := range layer.Experts {
			worst = max(worst, err)
		}
		for _, b := range layer.Blocks {
			if b.Name == outcome.MoE || b.Name == outcome.RecordedMoE {
				worst = max(worst, b.Error)
			}
		}
	}
	summary := display.Count(f.Experts, "expert") + " in " + display.Count(f.MoEBlocks, "block")
	if compared {
		summary += fmt.Sprint(", worst error ", worst)
	} else {
		summary += ", checked only for NaN and infinity"
	}
	if f.Routing.Tokens > 0 {
		summary += "; " + f.Routing.String()
	}
	return summary
}

func (f *Forward) logitsSummary() string {
	summary := display.Count(f.Tokens, "token") + " through " + display.Count(len(f.Layers), "layer")
	var drifts []Measure
	for _, b := range f.Outer {
		switch b.Name {
		case outcome.Logits, outcome.RecordedLogits, outcome.RecordedMTPLogits:
			summary += fmt.Sprintf(", %s error %v", b.Name, b.Error)
		case outcome.Drift:
			drifts = append(drifts, b.Error)
		}
	}
	if drifts != nil {
		summary += fmt.Sprint(", worst drift of a share ", slices.Max(drifts))
	}
	return summary
}

func (r *Report) modulesSummary() string {
	var worst Measure
	for _, m := range r.Modules {
		worst = max(worst, m.Error)
	}
	return fmt.Sprintf("%s, worst error %v", display.Count(len(r.Modules), "module"), worst)
}

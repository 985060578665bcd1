package verify

import (
	"context"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// CheckOptimizer compares the training state, parameter by parameter, and its counters. It runs if the
// subjects have Training, and is not to be listed in Options.Checks.
const CheckOptimizer Check = outcome.Optimizer

func (r *run) checkTraining(ctx context.Context) error {
	var states [2]*model.Training
	if !slices.ContainsFunc(r.subjects, func(s *Subject) bool { return s.Training != nil }) {
		return nil
	}
	for i, s := range r.subjects {
		if states[i] = s.Training; s.Training == nil || s.Model.Spec == nil {
			return fmt.Errorf("%s has no training state to compare", s.Name)
		}
	}
	totals, err := r.models.Training(ctx, states[0], states[1], func(done, total int64) { r.Progress(CheckOptimizer, done, total) })
	summary := display.Count(totals.Replicas, "replica") + " compared"
	if r.models.B != nil {
		summary = fmt.Sprintf("%s, %s and %s", display.Count(totals.Compared, "tensor"), display.Count(totals.Counters, "counter"), summary)
	}
	if totals.Masters > 0 {
		summary += fmt.Sprintf(", %s held to the weights", display.Count(totals.Masters, "master"))
	}
	r.report.Checks = append(r.report.Checks, CheckResult{CheckOptimizer, Passed, fmt.Sprintf("%s, %d different", summary, totals.Different)})
	return err
}

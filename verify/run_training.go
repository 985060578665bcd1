package verify

import (
	"context"
	"fmt"
	"slices"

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
	r.report.Optimizer, r.report.Checks = new(OptimizerTotals(totals)), append(r.report.Checks, CheckResult{Check: CheckOptimizer, Status: Passed})
	return err
}

package verify

import (
	"cmp"
	"context"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/forward"
	"github.com/moeckpt/moeckpt/verify/internal/modules"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/share"
)

// checkModules holds each subject's modules against the other's unsharded weights, or against its own if it is alone.
func (r *run) checkModules(ctx context.Context) error {
	subjects, cast := r.subjects, r.Cast
	o := modules.Options{Tokens: r.Tokens, Jobs: r.Jobs, Seed: r.Seed, Expect: r.Expect}
	if !r.runs(checkModules) {
		subjects, o.Expect, cast = nil, "", 0
		for _, s := range r.subjects {
			if s.StateDict != nil && (r.asked(CheckMoE) || r.asked(CheckLogits)) {
				subjects = append(subjects, s.StateDict)
			}
		}
		if subjects == nil {
			return nil
		}
		r.report.Checks = append(r.report.Checks, CheckResult{Check: checkModules, Status: Passed})
	}
	a, b := subjects[0], subjects[len(subjects)-1]
	references := []*model.Model{b.Model, a.Model}
	if a.Edited != nil {
		references = []*model.Model{a.Model, a.Edited}
	}
	tolerance := forward.LimitsFor(r.Tolerance, cast, nil).Block
	for i, s := range subjects {
		if len(s.Modules) == 0 {
			continue
		}
		own := lists.Map(share.Slice(r.models.Share, s.Modules), func(_ int, m Module) modules.Module { return m.runnable() })
		results, err := modules.Run(ctx, own, references[i].Values, o)
		if err != nil {
			return err
		}
		for _, m := range results {
			result := ModuleResult{s.Name + ": " + m.Name, Measure(m.Error), tolerance, m.Error.Within(tolerance), m.Problem}
			if r.report.Modules = append(r.report.Modules, result); !result.OK {
				r.log.Add(outcome.Finding{Check: outcome.Modules, Block: result.Name, Message: cmp.Or(m.Problem, outcome.Exceeds(m.Error, tolerance))})
			}
		}
	}
	return nil
}

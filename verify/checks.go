package verify

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/compare"
	"github.com/moeckpt/moeckpt/verify/internal/forward"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// Check names one way of comparing checkpoints.
type Check string

// The checks.
const (
	// CheckTensors compares the logical parameters exactly, and every replica with its original.
	CheckTensors Check = "tensors"
	// CheckMoE runs every MoE block, and forces tokens through every expert.
	CheckMoE Check = "moe"
	// CheckLogits runs the whole model.
	CheckLogits Check = "logits"

	// checkModules stands in for the two forward checks where a state dict has Modules.
	checkModules Check = outcome.Modules
	// checkConfig is listed only if it fails: it takes the differences in settings that no forward check could.
	checkConfig Check = outcome.Config
)

// chooseChecks lists in the report the checks that will run, and those that cannot.
func (r *run) chooseChecks() error {
	all := []Check{CheckTensors, CheckMoE, CheckLogits}
	for _, check := range r.Checks {
		if !slices.Contains(all, check) {
			return fmt.Errorf("unknown check %q; valid: tensors moe logits", check)
		}
	}
	modules := slices.ContainsFunc(r.subjects, func(s *Subject) bool { return len(s.Modules) > 0 })
	reason := errors.New("--checks names neither moe nor logits")
	for _, check := range all {
		if !r.asked(check) || len(r.Checks) == 0 && r.needless(check) {
			continue
		}
		if check != CheckTensors && modules {
			r.report.Checks = append(r.report.Checks, CheckResult{Check: checkModules, Status: Passed})
			break
		}
		result := CheckResult{Check: check, Status: Passed}
		if err := r.obstacle(check); err != nil {
			if len(r.Checks) > 0 {
				return fmt.Errorf("the %s check cannot run: %w", check, err)
			}
			result.Status, result.Summary, reason = Skipped, err.Error(), err
		}
		r.report.Checks = append(r.report.Checks, result)
	}
	switch {
	case r.Dump != "" && r.runs(checkModules):
		return errors.New("--dump needs a model of a known family, not a state dict")
	case r.Expect+r.Dump != "" && !r.runsForward() && !r.runs(checkModules):
		return fmt.Errorf("--expect and --dump need a forward pass, but %w", reason)
	}
	return nil
}

// obstacle returns the reason why a check cannot run.
func (r *run) obstacle(check Check) error {
	if check == CheckTensors {
		return nil
	}
	for _, s := range r.subjects {
		if err := s.obstacle(check); err != nil {
			return fmt.Errorf("%s: %w", s.Name, err)
		}
	}
	return nil
}

func (s *Subject) obstacle(check Check) error {
	spec := s.Model.Spec
	switch {
	case spec == nil:
		names := lists.Map(model.Families(), func(_ int, f model.Family) string { return f.Name })
		return fmt.Errorf("its architecture is unknown; known families: %s", strings.Join(names, " "))
	case s.Ranks == nil:
		return errors.New("its layout does not say how its ranks compute")
	case check == CheckLogits:
		return cmp.Or(s.Model.Require(compare.ContextLength), forward.Obstacle(spec))
	case !hasMoE(spec):
		return errors.New("it has no MoE layer")
	}
	return s.Model.Require(compare.KeysOutsideMoE()...)
}

func hasMoE(spec *model.Spec) bool {
	return slices.ContainsFunc(spec.Layers, func(l model.Layer) bool { return l.MoE.Experts > 0 })
}

// needless reports whether a check has nothing to look at, as the MoE check in dense models.
func (r *run) needless(check Check) bool {
	return check == CheckMoE && !slices.ContainsFunc(r.subjects, func(s *Subject) bool { return s.Model.Spec == nil || hasMoE(s.Model.Spec) })
}

func (r *run) asked(check Check) bool { return len(r.Checks) == 0 || slices.Contains(r.Checks, check) }

// conclude completes the report from the log.
func (r *run) conclude() {
	report := r.report
	report.Findings, report.Warnings = append([]Finding{}, lists.Map(r.log.Findings, exportFinding)...), r.log.Warnings
	report.Edited, report.PaddingDiffers = r.models.Edited, r.models.PaddingDiffers
	report.Passed = len(report.Findings) == 0
	for _, f := range report.Findings {
		report.result(f.Check).Status = Failed
	}
	for _, check := range []Check{CheckTensors, CheckMoE, CheckLogits} {
		result := report.result(check)
		if result == nil && !r.needless(check) || result != nil && (result.Status == Skipped || result.Status == Stopped) {
			report.NotShown = append(report.NotShown, check)
		}
	}
	if b := r.models.B; b != nil && !slices.Equal(unknownSettings(r.models.A.Model), unknownSettings(b.Model)) {
		report.NotShown = append(report.NotShown, checkConfig)
	}
	if report.Shares != nil {
		report.Shares[0].Passed = report.Passed
	}
	report.summarise(r.models.B != nil || r.pass.Expect != nil && len(r.pass.Expect.MoE) > 0)
	report.Verdict = report.verdict()
}

func (r *run) runs(check Check) bool {
	result := r.report.result(check)
	return result != nil && result.Status != Skipped
}

func (r *run) runsForward() bool { return r.runs(CheckMoE) || r.runs(CheckLogits) }

func unknownSettings(m *model.Model) []string {
	if m.Config == nil {
		return nil
	}
	return m.Config.Warnings()
}

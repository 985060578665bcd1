package verify

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/forward"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// verdict sums the report up in a line that claims only what was shown.
func (r *Report) verdict() string {
	line := r.claim()
	if r.partial() {
		line = strings.Replace(line, ": ", ": in "+r.coverage()+": ", 1)
	}
	if r.Forward != nil {
		line += ", on " + r.Forward.Device
	}
	if logits := r.result(CheckLogits); logits != nil && logits.Status == Passed && len(r.Shares) > 0 && !r.partial() {
		line += fmt.Sprintf("; run in %d shares, not from end to end", len(r.Shares))
	}
	if r.Passed && r.B != "" && r.result(CheckOptimizer) != nil {
		line += "; the training state is equal"
	}
	if r.Passed && r.B == "" && r.Expect == "" {
		line += "; there was nothing to compare it with"
	}
	if r.PaddingDiffers {
		line += "; the padding rows differ, so the two would not train alike"
	}
	// Whoever asked only for the tensors needs no reminder of the rest.
	if len(r.NotShown) == 0 || r.result(CheckMoE) == nil && r.result(CheckLogits) == nil && r.result(checkModules) == nil {
		return line
	}
	verb := "agree"
	if r.B == "" && r.Expect == "" {
		verb = "are sound"
	}
	return fmt.Sprintf("%s; not shown: that %s %s", line, subjectsOf(r.NotShown), verb)
}

func (r *Report) claim() string {
	switch {
	case !r.Passed:
		return "FAILED: " + r.failures()
	case r.B == "" && r.Expect == "":
		return "OK: " + r.A + " is consistent"
	case r.B == "":
		return "OK: " + r.A + " matches " + r.Expect
	case r.Rounding != nil && (r.Forward == nil || !r.Forward.Lossy):
		return "OK: every weight is within its rounding"
	case r.Forward == nil && len(r.Modules) == 0:
		return "OK: the tensors are equal"
	case r.Forward != nil && r.Forward.Lossy && r.Forward.excused():
		return "OK: the function differs, as --allow-lossy allowed"
	case r.Forward != nil && r.Forward.Lossy:
		return "OK: the conversion is lossy, but this input showed no difference"
	}
	claim := "OK: equivalent"
	if len(r.NotShown) > 0 || r.PaddingDiffers {
		var passed []Check
		for _, result := range r.Checks {
			if result.Status == Passed && result.Check != CheckOptimizer {
				passed = append(passed, result.Check)
			}
		}
		claim = "OK: " + subjectsOf(passed) + " agree"
	}
	if r.Forward != nil && r.Forward.Tolerance > forward.BlockTolerance {
		claim += fmt.Sprintf(" within a tolerance of %g", r.Forward.Tolerance)
	}
	if r.Forward != nil && r.Forward.excused() {
		claim += " block by block, though rounding makes the logits drift"
	}
	return claim
}

func (r *Report) failures() string {
	var kinds []string
	differences := len(r.Findings)
	if slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.NotFinite }) {
		kinds, differences = append(kinds, "NaN or infinity in "+r.A), differences-1
	}
	if differences > 0 {
		kinds = append(kinds, display.Count(differences, "difference"))
	}
	return strings.Join(kinds, ", and ")
}

// subjectsOf names what some checks look at, as in "the tensors and the logits".
func subjectsOf(checks []Check) string {
	names := lists.Map(checks, func(_ int, check Check) string {
		switch check {
		case CheckMoE:
			return "the MoE blocks"
		case checkConfig:
			return "the settings that moeckpt does not know"
		}
		return "the " + string(check)
	})
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " and " + names[last]
	}
	return strings.Join(names, "")
}

// excused reports whether a token was rerouted or a block lies above its tolerance.
func (f *Forward) excused() bool {
	above := func(b Block) bool { return !outcome.Measure(b.Error).Within(b.Tolerance) }
	return f.Routing.Rerouted > 0 || slices.ContainsFunc(f.Outer, above) ||
		slices.ContainsFunc(f.Layers, func(l LayerResult) bool { return slices.ContainsFunc(l.Blocks, above) })
}

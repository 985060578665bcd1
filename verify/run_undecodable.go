package verify

import (
	"errors"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// stopIfUndecodable makes a finding of a quantised weight that cannot be decoded, as with a NaN for a scale,
// and reports whether err was that. It is a fault of the checkpoint, and ends all checks.
func (r *run) stopIfUndecodable(err error) bool {
	cause, ok := errors.AsType[*schemes.DecodeError](err)
	if !ok {
		return false
	}
	r.report.Tensors, r.report.Rounding = nil, nil // They count only a part.
	finding := outcome.Finding{Message: cause.Error(), Cause: "a quantised weight cannot be decoded"}.At(cause.Parts)
	finding.Param = finding.Tensor
	for i := range r.report.Checks {
		if result := &r.report.Checks[i]; result.Status != Skipped {
			if result.Status, result.Summary = Stopped, finding.Cause; finding.Check == "" {
				finding.Check = string(result.Check)
			}
		}
	}
	r.log.Add(finding)
	return true
}

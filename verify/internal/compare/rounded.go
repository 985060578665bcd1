package compare

import (
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// coarsest is the greatest relative error of a quantised matrix that passes. Under a scale that is far too
// large, zeros are within a step of any weights. Four bits give about 0.1.
const coarsest = 0.5

// Rounding sums up the quantised tensors that a TensorCheck has judged.
type Rounding struct {
	Tensors           int
	Error, WorstError outcome.Measure
	Worst             string
	// Norm is the L2 norm of the originals.
	Norm outcome.Measure
}

func (m *Models) sumRounding(pairs []*comparison) {
	var total schemes.Error
	for _, c := range slices.DeleteFunc(slices.Clone(pairs), func(c *comparison) bool { return c.Rounding == schemes.Error{} }) {
		own := outcome.Distance(c.Rounding).Relative()
		total.Add(c.Rounding)
		if m.Rounding.Tensors++; own > m.Rounding.WorstError {
			m.Rounding.Worst, m.Rounding.WorstError = c.finding.Param, own
		}
		if c.result.Count == 0 && !own.Within(coarsest) {
			f := c.finding.At(shard.Views(c.Got))
			f.Message, f.Cause = fmt.Sprintf("rounding leaves an error of %v", own), "its scales are too large for its weights"
			m.Log.Add(f)
		}
	}
	m.Rounding.Error, m.Rounding.Norm = outcome.Distance(total).Relative(), outcome.Measure(math.Sqrt(total.Norm))
}

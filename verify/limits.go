package verify

import (
	"math"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	// blockTolerance lies between the noise of summing in another order (2e-6 on tensor cores) and
	// the effect of zeroing one weight of a real-sized expert (1e-4).
	blockTolerance = 2e-5
	// recordedTolerance is wider, since another device or program shares none of our rounding.
	recordedTolerance = 1e-4
	scoreTolerance    = 1e-5
)

// castTolerance is several times the error that rounding every weight to a type causes in one block.
var castTolerance = map[tensor.DType]float64{tensor.F16: 3e-3, tensor.BF16: 2e-2, tensor.F8E4M3: 0.2}

// limits are the greatest errors that pass.
type limits struct {
	block, recorded, logits float64 // relative L2
	score                   float64 // absolute, in a router's biased scores; also the margin of a near-tie
}

func limitsFor(o Options, spec *model.Spec) limits {
	if t := o.Tolerance; t > 0 {
		return limits{block: t, recorded: t, logits: t, score: max(scoreTolerance, t/2)}
	}
	depth := 5.0
	if spec != nil {
		depth = max(depth, float64(len(spec.Layers)))
	}
	if t, ok := castTolerance[o.Cast]; ok {
		// Rounding errors are independent, so they add as squares. Unrelated logits are 1.4 apart.
		return limits{block: t, recorded: t, logits: min(t*math.Sqrt(depth), 1), score: t / 2}
	}
	return limits{block: blockTolerance, recorded: recordedTolerance, logits: blockTolerance * depth, score: scoreTolerance}
}

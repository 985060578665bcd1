package forward

import (
	"math"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	// BlockTolerance lies between the noise of summing in another order (2e-6 on tensor cores) and
	// the effect of zeroing one weight of a real-sized expert (1e-4).
	BlockTolerance = 2e-5
	// recordedTolerance is wider, since another device or program shares none of our rounding.
	recordedTolerance = 1e-4
	scoreTolerance    = 1e-5
)

// castTolerance is several times the error that rounding every weight to a type causes in one block.
var castTolerance = map[tensor.DType]float64{tensor.F16: 3e-3, tensor.BF16: 2e-2, tensor.F8E4M3: 0.2}

// Limits are the greatest errors that pass.
type Limits struct {
	Block, Recorded, Logits float64 // relative L2
	Score                   float64 // absolute, in a router's biased scores; also the margin of a near-tie
}

// OfQuantised widens the limits for weights that the tensors check has judged one by one, unless a tolerance
// was given. Four bits move a block by up to half, and unrelated outputs are 1.4 apart.
func (l Limits) OfQuantised(tolerance float64) Limits {
	if tolerance == 0 {
		l.Block, l.Logits = 1, 1
	}
	return l
}

// LimitsFor takes the Tolerance and the Cast of verify.Options.
func LimitsFor(tolerance float64, cast tensor.DType, spec *model.Spec) Limits {
	if t := tolerance; t > 0 {
		return Limits{Block: t, Recorded: t, Logits: t, Score: max(scoreTolerance, t/2)}
	}
	depth := 5.0
	if spec != nil {
		depth = max(depth, float64(len(spec.Layers)))
	}
	if t, ok := castTolerance[cast]; ok {
		// Rounding errors are independent, so they add as squares. Unrelated logits are 1.4 apart.
		return Limits{Block: t, Recorded: t, Logits: min(t*math.Sqrt(depth), 1), Score: t / 2}
	}
	return Limits{Block: BlockTolerance, Recorded: recordedTolerance, Logits: BlockTolerance * depth, Score: scoreTolerance}
}

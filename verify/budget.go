package verify

import (
	"github.com/moeckpt/moeckpt/internal/units"
	"github.com/moeckpt/moeckpt/model"
)

const defaultWeightBudget = 256 << 20

// weightBudget returns the bytes of weights that may be on the device at once.
func (p *pass) weightBudget() int64 {
	if p.MaxMemory <= 0 {
		return defaultWeightBudget
	}
	activations := p.activationBytes()
	if activations > p.MaxMemory {
		p.report.warnf("the activations of %s take about %s, which is more than --max-memory; fewer --tokens take less",
			count(p.tokens, "token"), units.Bytes(activations))
	}
	// Half of what is left is for the garbage collector's slack.
	return max((p.MaxMemory-activations)/2, p.MaxMemory/8, 1)
}

// activationBytes estimates the peak, which lies in the largest MoE block, or in a dense MLP or the head.
func (p *pass) activationBytes() int64 {
	const streams = 8 // matrices as large as the residual stream
	spec, tokens := p.spec(), p.tokens*len(p.sides)
	most := tokens * 2 * min(spec.Vocab, headRows)
	for _, layer := range spec.Layers {
		// Each choice has a row of input, a row of output on each side, and rows of gate and up.
		choices := tokens*layer.MoE.Router.TopK + forcedTokens*layer.MoE.Experts
		most = max(most, choices*((1+len(p.sides))*spec.Hidden+2*layer.MoE.Width), tokens*2*layer.Dense)
	}
	return 4 * int64(most+streams*tokens*spec.Hidden)
}

// layerBytes returns roughly the bytes of A's weights up to the end of each layer, and then of all.
func (p *pass) layerBytes() []int64 {
	spec := p.spec()
	sizes := make([]int64, len(spec.Layers)+1)
	for param := range spec.Params() {
		layer := param.Layer
		if param.Role == model.Head {
			layer = len(spec.Layers)
		}
		if param.Role != model.Embedding && param.Layer < len(spec.Layers) && (p.whole || param.Role.OfExpert()) {
			sizes[layer] += 2 * int64(spec.Shape(param).Elements())
		}
	}
	for i := range spec.Layers {
		sizes[i+1] += sizes[i]
	}
	return sizes
}

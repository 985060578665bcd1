package verify

import (
	"cmp"
	"fmt"
)

const (
	defaultTokens = 256
	leastTokens   = 16
	maxTokens     = 1 << 15
	// forcedTokens is how many tokens each expert is sure to get. With fewer, one wrong weight can
	// hide in the rounding noise.
	forcedTokens = 16
	// routedForced is how many of the forced tokens the router scores too. Scoring all would take memory
	// that grows with the square of the experts.
	routedForced = 256

	mostWeightBytes  = 256 << 20
	leastWeightBytes = 8 << 20
	programBytes     = 32 << 20 // code, stacks and the runtime's own
	bytesPerTensor   = 1536     // its header, its place in the model, and its comparison
)

// workload sizes a forward pass.
type workload struct {
	// tokens counts those of the input, and perExpert those that are forced through each expert.
	tokens, perExpert int
	// weightBytes is how much of the weights may be on the device at once.
	weightBytes int64
}

// chooseWorkload cuts the forward pass down until it fits MaxMemory. An input that the caller
// chose keeps its length.
func (r *run) chooseWorkload() error {
	full := workload{cmp.Or(r.Tokens, defaultTokens), forcedTokens, cmp.Or(r.weightLimit, mostWeightBytes)}
	shortest := cmp.Or(r.Tokens, leastTokens)
	if ids := r.recordedIDs(); len(ids) > 0 {
		full.tokens, shortest, r.length = len(ids), len(ids), r.expect.length
	} else if r.runs(CheckLogits) {
		r.length = sequenceLength(r.a.Model.Spec, full.tokens)
		if full.tokens = r.length * ceilDiv(full.tokens, r.length); r.Tokens > 0 {
			shortest = full.tokens
		}
	}
	if r.workload = full; r.MaxMemory <= 0 {
		return nil
	}
	if least := r.memoryFor(workload{shortest, 1, leastWeightBytes}); least > r.MaxMemory {
		return fmt.Errorf("--max-memory is too little to verify this checkpoint; it needs %s", mebibytes(least))
	}
	w := workload{full.tokens, full.perExpert, leastWeightBytes}
	for r.memoryFor(w) > r.MaxMemory {
		shorter, fewer := w, w
		shorter.tokens, fewer.perExpert = max(w.tokens/2, shortest), max(w.perExpert/2, 1)
		if fewer == w || shorter != w && r.memoryFor(shorter) <= r.memoryFor(fewer) {
			w = shorter
		} else {
			w = fewer
		}
	}
	if w.tokens < full.tokens || w.perExpert < full.perExpert {
		full.weightBytes = leastWeightBytes
		r.report.warnf("to stay under --max-memory, the input had %s and %d more were forced through each expert; the usual %d and %d need %s",
			count(w.tokens, "token"), w.perExpert, full.tokens, full.perExpert, mebibytes(r.memoryFor(full)))
	}
	w.weightBytes = min(r.weightBytes, leastWeightBytes+(r.MaxMemory-r.memoryFor(w))/2)
	r.workload, r.length = w, min(r.length, w.tokens)
	return nil
}

// mebibytes rounds up, so that the figure will do for --max-memory.
func mebibytes(bytes int64) string { return fmt.Sprint((bytes+1<<20-1)>>20, "MiB") }

// memoryFor estimates the peak of the whole process. The factors are the garbage collector's slack.
func (r *run) memoryFor(w workload) int64 {
	total := programBytes + 2*w.weightBytes
	for _, s := range r.subjects() {
		total += bytesPerTensor * int64(len(s.Model.Values))
	}
	if r.runsForward() {
		total += r.activationBytes(w) * 4 / 3
	}
	return total
}

// activationBytes estimates the peak, which lies in the largest MoE block, or in a dense MLP or the head.
func (r *run) activationBytes(w workload) int64 {
	const streams = 8 // matrices as large as the residual stream
	spec, sides := r.a.Model.Spec, len(r.subjects())
	tokens := w.tokens * sides
	most := tokens * 2 * min(spec.Vocab, headRows)
	for i, layer := range spec.Layers {
		// Each choice has a row of input, a row of output on each side, and rows of gate and up.
		choices := (tokens+r.recordedMoE(i).input.rows())*layer.MoE.Router.TopK + w.perExpert*layer.MoE.Experts
		// Each side's router has logits, scores, and a copy of those on the host.
		scores := 3 * sides * (tokens + r.recordedMoE(i).input.rows() + min(routedForced, w.perExpert*layer.MoE.Experts)) * layer.MoE.Experts
		most = max(most, scores+choices*((1+sides)*spec.Hidden+2*layer.MoE.Width), tokens*2*layer.Dense)
	}
	return 4 * int64(most+streams*tokens*spec.Hidden)
}

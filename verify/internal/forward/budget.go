package forward

import (
	"cmp"
	"context"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/verify/internal/loader"
)

const (
	defaultTokens = 256
	leastTokens   = 16
	// forcedTokens is how many tokens each expert is sure to get. With fewer, one wrong weight can
	// hide in the rounding noise.
	forcedTokens = 16
	// routedForced is how many of the forced tokens the router scores too. Scoring all would take memory
	// that grows with the square of the experts.
	routedForced = 256

	// These bound the weights that are in the host's memory at once.
	mostWeightBytes  = 256 << 20
	leastWeightBytes = 8 << 20
	// mostGPUBytes bounds those in a GPU's.
	mostGPUBytes = 6 << 30

	bytesPerTensor = 1536 // its header, its place in the model, and its comparison
)

// ProgramBytes is the memory of the code, the stacks and the runtime.
const ProgramBytes = 32 << 20

// Workload sizes a forward pass.
type Workload struct {
	// Tokens counts those of the input, and perExpert those that are forced through each expert.
	Tokens, perExpert int
	// length is that of each sequence of the input.
	length int
	// weightBytes is how much of the weights may be in the host's memory at once.
	weightBytes int64
	// limitsGPU says that the caller chose weightBytes, which then bounds a GPU's memory too.
	limitsGPU bool
}

// Fit sets the Workload, cut down until the process fits in maxMemory. An input that the caller chose keeps
// its length. Any argument may be 0, for the default.
func (o *Options) Fit(tokens int, weightBytes, maxMemory int64) error {
	full := Workload{Tokens: cmp.Or(tokens, defaultTokens), perExpert: forcedTokens, weightBytes: cmp.Or(weightBytes, mostWeightBytes), limitsGPU: weightBytes > 0}
	shortest := cmp.Or(tokens, leastTokens)
	if ids := o.recordedIDs(); len(ids) > 0 {
		full.Tokens, shortest, full.length = len(ids), len(ids), o.Expect.Length
	} else if o.Logits {
		full.length = sequenceLength(o.A.Model.Spec, full.Tokens)
		if full.Tokens = arith.RoundUp(full.Tokens, full.length); tokens > 0 {
			shortest = full.Tokens
		}
	}
	if o.Workload = full; maxMemory <= 0 {
		return nil
	}
	if least := o.memoryFor(Workload{Tokens: shortest, perExpert: 1, weightBytes: leastWeightBytes}); least > maxMemory {
		return fmt.Errorf("--max-memory is too little to verify this checkpoint; it needs %s", mebibytes(least))
	}
	w := full
	w.weightBytes = leastWeightBytes
	for o.memoryFor(w) > maxMemory {
		shorter, fewer := w, w
		shorter.Tokens, fewer.perExpert = max(w.Tokens/2, shortest), max(w.perExpert/2, 1)
		if fewer == w || shorter != w && o.memoryFor(shorter) <= o.memoryFor(fewer) {
			w = shorter
		} else {
			w = fewer
		}
	}
	if w.Tokens < full.Tokens || w.perExpert < full.perExpert {
		full.weightBytes = leastWeightBytes
		o.Log.Warnf("to stay under --max-memory, the input had %s and %d more were forced through each expert; the usual %d and %d need %s",
			display.Count(w.Tokens, "token"), w.perExpert, full.Tokens, full.perExpert, mebibytes(o.memoryFor(full)))
	}
	w.weightBytes = min(o.weightBytes, leastWeightBytes+(maxMemory-o.memoryFor(w))/2)
	w.length = min(w.length, w.Tokens)
	o.Workload = w
	return nil
}

// newLoader takes a third of a GPU's free memory at most, since its pool of memory may hold twice what is in use.
func (o *Options) newLoader(ctx context.Context, on kernels.Device) *loader.Loader {
	budget, jobs := o.weightBytes, o.Jobs
	if device, ok := on.(region.Device); ok && !o.limitsGPU {
		if free := device.FreeMemory(); free > 0 { // The host then holds only each reader's band.
			budget, jobs = max(min(free/3, mostGPUBytes), leastWeightBytes), min(jobs, int(o.weightBytes/kernels.FillBytes))
		}
	}
	return loader.New(ctx, on, budget, jobs)
}

// mebibytes rounds up, so that the figure will do for --max-memory.
func mebibytes(bytes int64) string { return fmt.Sprint(arith.CeilDiv(bytes, 1<<20), "MiB") }

// memoryFor estimates the peak of the whole process. The factors are the garbage collector's slack.
func (o *Options) memoryFor(w Workload) int64 {
	total := ProgramBytes + 2*w.weightBytes
	for _, s := range o.Subjects() {
		total += bytesPerTensor * int64(len(s.Model.Values))
	}
	if o.MoE || o.Logits {
		total += o.activationBytes(w) * 4 / 3
	}
	return total
}

// activationBytes estimates the peak, which lies in the head or in the largest block.
func (o *Options) activationBytes(w Workload) int64 {
	const streams = 8 // matrices as large as the residual stream
	spec, sides := o.A.Model.Spec, len(o.Subjects())
	tokens := w.Tokens * sides
	most := tokens * 2 * min(spec.Vocab, headRows)
	for i := range o.depth() {
		for _, b := range spec.Layer(i).Blocks() {
			if activations := kinds[b.Kind].activations; activations != nil {
				most = max(most, activations(o, w, i))
				continue
			}
			for param := range spec.BlockParams(i, b) {
				most = max(most, tokens*2*spec.Shape(param)[0])
			}
		}
	}
	return 4 * int64(most+streams*tokens*spec.Hidden*spec.Streams())
}

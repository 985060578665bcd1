package schemes

import (
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// Set holds the schemes that one checkpoint may use. Each tensor shows for itself which it does.
type Set []Scheme

// All returns every format under each of its names, with its usual settings. The caller must not change it.
func All() Set { return all }

var all = slices.Concat(Set{
	UsualFP8(nil), MXFP4{}, FP8{Block: UsualFP8(nil).Block, Maker: DeepSeekV4}, MXFP4{DeepSeekV4},
	FP8{Block: [2]int{1, 0}, Maker: CompressedTensors}, Int4{Group: 32}, Int4{Group: 32, Asymmetric: true},
	NVFP4{CompressedTensors}, NVFP4{ModelOpt}, MXFP4{CompressedTensors}, MXFP8{CompressedTensors},
}, perTensor(Original), perTensor(CompressedTensors))

// Of returns the scheme of one matrix or stack of them, or nil if it is not quantised. stored describes a
// part, and has no DType if there is none. Failing a scheme that fits, it returns the nearest one, so that
// the caller can say what is wrong.
func (set Set) Of(stored func(Part) tensor.Info) (nearest Scheme) {
	var best []int
	for _, s := range set {
		if score := fit(s, stored); slices.Compare(score, best) > 0 {
			nearest, best = s, score
		}
	}
	return nearest
}

// fit ranks a scheme by the parts that are there, that have its types, that are not missing, that fit each
// other, and that have its Fixed shapes. It returns nil if nothing is there but a tensor of the weight's own name.
func fit(s Scheme, stored func(Part) tensor.Info) []int {
	const present, typed, missing, shaped, fixed = 0, 1, 2, 3, 4
	score, named := make([]int, 5), false
	var matrices []tensor.Info
	for _, part := range s.Parts() {
		info := stored(part)
		if info.DType == 0 {
			score[missing]--
			continue
		}
		if score[present]++; part.Accepts(info.DType) {
			score[typed]++
		}
		named = named || part.Suffix != ""
		if part.Global() && len(info.Shape) <= 2 && !info.Shape.Equal(part.Fixed) {
			score[fixed]--
		}
		info.Shape = part.Unfold(info.Shape)
		if n := len(info.Shape); n > 2 && part.Global() && info.Shape[n-2]*info.Shape[n-1] <= 2*part.Cells[1] {
			info.Shape = part.Cells[:] // a stack has them for the gate and for the up
		} else if n > 2 {
			info.Shape = info.Shape[n-2:]
		}
		matrices = append(matrices, info)
	}
	if !named {
		return nil
	}
	if score[missing] == 0 {
		if _, err := Matrix(s, matrices); err == nil {
			score[shaped] = 1
		}
	}
	return score
}

// Parts returns the parts of all the schemes.
func (set Set) Parts() (parts []Part) {
	for _, s := range set {
		parts = append(parts, s.Parts()...)
	}
	return parts
}

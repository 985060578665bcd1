package schemes

import (
	"cmp"
	"math"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// FP8 is E4M3 codes, and a float scale for each block, row or matrix.
type FP8 struct {
	// Block is the rows and columns that share a scale. 0 is the whole axis.
	Block [2]int
	// PowerOfTwo makes each scale one, as scale_fmt ue8m0 promises. Decoding does not depend on it.
	PowerOfTwo bool
	Maker      Maker
	// Axes counts those of a matrix's only scale, which is stored as [], [1] or [1, 1].
	Axes int
}

// perTensor returns FP8 with one scale for the matrix, in each of its shapes, the maker's usual one first.
func perTensor(maker Maker) (set Set) {
	usual := map[Maker]int{ModelOpt: 0, CompressedTensors: 1, Original: 2}[maker]
	for i := range 3 {
		set = append(set, FP8{Maker: maker, Axes: (usual + i) % 3})
	}
	return set
}

func (FP8) String() string { return "FP8" }

var anyScales = []tensor.DType{tensor.F32, tensor.BF16, tensor.F16, tensor.F8E8M0, tensor.F8E4M3, tensor.F8E5M2}

// Parts implements Scheme.
func (f FP8) Parts() []Part {
	scales := Part{State: "scales", Suffix: "_scale", DTypes: asBF16, Tile: f.Block, Cells: one}
	switch f.Maker {
	case Original:
		scales.Suffix, scales.DTypes = "_scale_inv", anyScales
	case DeepSeekV4:
		scales.State, scales.Suffix, scales.DTypes = "block scales", ".scale", anyScales
	}
	if f.global() {
		scales.State, scales.Fixed = [...]string{"scalar scales", "tensor scales", "matrix scales"}[f.Axes], tensor.Shape{1, 1}[:f.Axes]
		if f.Maker == Original {
			scales.State = "inverse " + scales.State
		}
	}
	return []Part{groupedCodes("", asE4M3, 1, 1), scales}
}

func (f FP8) global() bool { return f.Block == [2]int{} }

// Decode implements Scheme.
func (f FP8) Decode(dst tensor.Block, parts []tensor.Block, at [2]int) error {
	block, origin, scales := f.Block, [2]int{}, parts[1]
	for axis, size := range block {
		if size == 0 {
			block[axis] = max(dst.Shape[axis], 1)
		} else {
			origin[axis] = at[axis] % size
		}
	}
	if f.Formula().RoundedScale {
		scales = kernels.FloatBlock([]float32{vector.BF16(first(scales))}, scales.Shape)
	}
	return kernels.DecodeFP8(dst, parts[0], scales, block, origin)
}

// Encode implements Scheme.
func (f FP8) Encode(parts []tensor.Block, src tensor.Block) (*Error, error) {
	e := encoder{tile: f.Block, scale: f.scaleIn(parts[1].DType), code: vector.CodeE4M3, decodesOtherwise: f.Maker == ModelOpt}
	// llm-compressor adds a zero point of 0, but not where it writes blocks.
	e.BF16, e.PlusZero = f.Maker == CompressedTensors || f.Maker == ModelOpt, f.Maker == CompressedTensors && f.Block[1] == 0
	if !f.global() {
		return e.encode(parts[0], parts[1], src)
	}
	scale := first(parts[1])
	e.tile, e.scale = [2]int{1, 0}, func(float32) float32 { return scale }
	return e.encode(parts[0], tensor.NewBlock(tensor.F32, tensor.Shape{src.Shape[0], 1}), src)
}

// scaleIn returns the rule that gives a block's scale from its greatest magnitude.
func (f FP8) scaleIn(dtype tensor.DType) func(float32) float32 {
	switch {
	case f.PowerOfTwo || dtype == tensor.F8E8M0:
		return func(largest float32) float32 { return powerAbove(cmp.Or(largest/e4m3.Top, 1)) }
	case f.Maker == CompressedTensors:
		return func(largest float32) float32 { return positive(largest / e4m3.Top) }
	}
	return func(largest float32) float32 { return cmp.Or(largest/e4m3.Top, 1) }
}

// powerAbove rounds up to a power of two, and gives at least 2^-126.
func powerAbove(v float32) float32 {
	const fraction = 1<<23 - 1
	return math.Float32frombits((math.Float32bits(v) + fraction) &^ fraction)
}

// positive replaces a scale of zero, as compressed-tensors does.
func positive(scale float32) float32 {
	if vector.BF16(scale) == 0 {
		return 0x1p-7
	}
	return scale
}

// FillGlobals implements WithGlobals.
func (f FP8) FillGlobals(parts []tensor.Block, _ tensor.Shape, largest func() (float32, error)) error {
	most, err := largest()
	return cmp.Or(err, storeScales(parts[1].Data, parts[1].DType, []float32{f.scaleIn(parts[1].DType)(most)}))
}

// Reach implements WithGlobals.
func (FP8) Reach(parts []tensor.Block) float32 { return first(parts[1]) * e4m3.Top }

// Formula implements Scheme.
func (f FP8) Formula() Formula { return Formula{RoundedScale: f.Maker == ModelOpt, Grid: e4m3} }

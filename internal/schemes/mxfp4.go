package schemes

import (
	"cmp"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// MXFP4 is two E2M1 codes a byte, and a power of two for each 32 weights of a row. DeepSeek-V4 calls it FP4.
type MXFP4 struct{ Maker Maker }

func (MXFP4) String() string { return "MXFP4" }

// Parts implements Scheme.
func (m MXFP4) Parts() []Part {
	codes, scales := groupedCodes("_packed", asBytes, mxGroup, mxGroup/2), groupScales(asU8, mxGroup)
	switch m.Maker {
	case Original:
		codes.Suffix, codes.Grouped, scales.Suffix = "_blocks", true, "_scales"
	case DeepSeekV4:
		codes.Suffix, codes.DTypes = "", []tensor.DType{tensor.I8, tensor.U8}
		scales.State, scales.Suffix, scales.DTypes = "block scales", ".scale", asE8M0
	}
	return []Part{codes, scales}
}

// Decode implements Scheme.
func (MXFP4) Decode(dst tensor.Block, parts []tensor.Block, _ [2]int) error {
	codes, scales := parts[0], parts[1]
	codes.DType, scales.DType = tensor.U8, tensor.U8
	return kernels.DecodeMXFP4(dst, codes, scales)
}

// Encode implements Scheme.
func (m MXFP4) Encode(parts []tensor.Block, src tensor.Block) (*Error, error) {
	e := encoder{tile: [2]int{1, mxGroup}, scale: func(largest float32) float32 { return powerNear(largest, 2) }, code: vector.CodeE2M1}
	if m.Maker == DeepSeekV4 {
		e.scale, e.code = func(largest float32) float32 { return powerAbove(cmp.Or(largest/e2m1.Top, 1)) }, vector.CodeE2M1TiesToZero
	}
	return e.encode(parts[0], parts[1], src)
}

// Formula implements Scheme.
func (MXFP4) Formula() Formula {
	return Formula{Nibbles: e2m1Values[CompressedTensors], Grid: e2m1.saturating(8)}
}

package schemes

import (
	"errors"
	"math"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/tensor"
)

// mxGroup is the number of weights of a row that share a power of two in the microscaling formats.
const mxGroup = 32

// MXFP8 is E4M3 codes, and a power of two for each 32 weights of a row.
type MXFP8 struct{ Maker Maker }

func (MXFP8) String() string { return "MXFP8" }

// Parts implements Scheme.
func (MXFP8) Parts() []Part {
	return []Part{groupedCodes("", asE4M3, mxGroup, mxGroup), groupScales(asU8, mxGroup)}
}

// Decode implements Scheme.
func (MXFP8) Decode(dst tensor.Block, parts []tensor.Block, _ [2]int) error {
	return decodeRows(dst, parts, func(_ int, dst []uint16, codes []byte, scales []float32) error {
		if !vector.ExpandE4M3(dst, codes, scales, mxGroup) {
			return errors.New("an MXFP8 code or scale is NaN, or their product overflows BF16")
		}
		return nil
	})
}

// Encode implements Scheme.
func (m MXFP8) Encode(parts []tensor.Block, src tensor.Block) (*Error, error) {
	e := encoder{tile: [2]int{1, mxGroup}, scale: func(largest float32) float32 { return powerNear(largest, 8) }, code: vector.CodeE4M3}
	if e.PlusZero = m.Maker == CompressedTensors; m.Maker == ModelOpt {
		e.scale = func(largest float32) float32 { return max(powerAbove(largest/e4m3.Top), leastPower) }
	}
	return e.encode(parts[0], parts[1], src)
}

const leastPower = 0x1p-127

// powerNear is the scale of compressed-tensors: the power of two below a magnitude, or above it from
// 1.75 times that, over 2^shift.
func powerNear(largest float32, shift uint32) float32 {
	exponent := (math.Float32bits(largest) + 1<<21) >> 23
	if exponent <= shift {
		return leastPower
	}
	return math.Float32frombits((exponent - shift) << 23)
}

// Formula implements Scheme.
func (MXFP8) Formula() Formula { return Formula{Grid: e4m3.saturating(512)} }

package schemes

import (
	"cmp"
	"math"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	nvfp4Group = 16
	// nvfp4Top is the greatest product of a code and a group's scale.
	nvfp4Top = 6 * 448
)

// NVFP4 is two E2M1 codes a byte, an E4M3 scale for each 16 weights of a row, and a global scale.
// ModelOpt multiplies by that, and compressed-tensors divides.
type NVFP4 struct{ Maker Maker }

func (NVFP4) String() string { return "NVFP4" }

// Parts implements Scheme.
func (n NVFP4) Parts() []Part {
	codes := groupedCodes("_packed", asBytes, nvfp4Group, nvfp4Group/2)
	global := Part{State: "global scales", Suffix: "_global_scale", DTypes: asF32, Cells: one, Fixed: tensor.Shape{1}}
	if n.Maker == ModelOpt {
		codes.Suffix, global.Suffix, global.Fixed = "", "_scale_2", tensor.Shape{}
	}
	return []Part{codes, groupScales(asE4M3, nvfp4Group), global}
}

// e2m1Values is by code. ModelOpt reads code 8 as 0, and the others as -0.
var e2m1Values = map[Maker]*vector.Nibbles{
	ModelOpt:          {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6},
	CompressedTensors: {0, 0.5, 1, 1.5, 2, 3, 4, 6, math.Float32frombits(1 << 31), -0.5, -1, -1.5, -2, -3, -4, -6},
}

// Decode implements Scheme.
func (n NVFP4) Decode(dst tensor.Block, parts []tensor.Block, _ [2]int) error {
	f, global, zeros := n.Formula(), first(parts[2]), make([]float32, parts[1].Shape[1])
	return decodeRows(dst, parts, func(_ int, dst []uint16, codes []byte, scales []float32) error {
		f.applyGlobal(scales, global)
		return expandNibbles(f.Nibbles, dst, codes, zeros, scales, nvfp4Group)
	})
}

// Encode implements Scheme.
func (n NVFP4) Encode(parts []tensor.Block, src tensor.Block) (*Error, error) {
	f, global := n.Formula(), first(parts[2])
	e := encoder{tile: [2]int{1, nvfp4Group}, code: vector.CodeE2M1}
	e.divisor = func(stored, _ []float32) { f.applyGlobal(stored, global) }
	e.scale = func(largest float32) float32 {
		const lostToZero = 0x1p-10 // the greatest number that E4M3 rounds to 0
		if scale := global * vector.BF16(largest/e2m1.Top); scale > lostToZero {
			return scale
		}
		return 0.125
	}
	if n.Maker == ModelOpt {
		e.scale = func(largest float32) float32 {
			if largest == 0 {
				return 1
			}
			return max(largest/(e2m1.Top*global), 0x1p-9)
		}
	}
	return e.encode(parts[0], parts[1], src)
}

// FillGlobals implements WithGlobals.
func (n NVFP4) FillGlobals(parts []tensor.Block, _ tensor.Shape, largest func() (float32, error)) error {
	most, err := largest()
	global := most / nvfp4Top
	if n.Maker == CompressedTensors {
		global = vector.BF16(vector.BF16(1/most) * nvfp4Top)
	}
	if global == 0 || !vector.Finite(global) {
		global = 1
	}
	return cmp.Or(err, storeScales(parts[2].Data, parts[2].DType, []float32{global}))
}

// Reach implements WithGlobals.
func (n NVFP4) Reach(parts []tensor.Block) float32 {
	reach := []float32{nvfp4Top}
	n.Formula().applyGlobal(reach, first(parts[2]))
	return reach[0]
}

// Formula implements Scheme. The least scales of E4M3 may be rounded down by a third.
func (n NVFP4) Formula() Formula {
	f := Formula{Nibbles: e2m1Values[n.Maker], Global: 2, Divide: n.Maker != ModelOpt, Grid: e2m1.saturating(9)}
	f.Grid.Floor = 1.0 / 32 // a group whose scale underflows in E4M3 becomes zeros
	return f
}

package schemes

import (
	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Formula states a scheme's decoding, for a GPU to repeat: a weight is (code - zero point) * scale, rounded to BF16.
type Formula struct {
	// Nibbles has the values of four-bit codes, of which the low one comes first. Without it the codes are E4M3.
	Nibbles *vector.Nibbles
	// RoundedScale rounds each scale to BF16 first.
	RoundedScale bool
	// Global, Zeros and Sizes are indices of parts, or 0 for none. The scales are multiplied by the Global
	// one, or with Divide divided by it. Zeros and Sizes are as in Int4.
	Global, Zeros, Sizes int
	Divide               bool
	// Grid is the values that a code can have. Its Floor is subject to the global scale too.
	Grid Grid
}

// applyGlobal turns the scales of groups into what their codes are multiplied by.
func (f Formula) applyGlobal(scales []float32, global float32) {
	if f.Divide {
		vector.Division{}.Divide(scales, []float32{global}, len(scales))
		return
	}
	for i := range scales {
		scales[i] *= global
	}
}

// steps returns the values that a code can have, and what each cell of the scales multiplies them by.
func (f Formula) steps(parts []tensor.Block) (Grid, []float32) {
	scales := kernels.Floats(asFloat(parts[1]))
	if f.Global != 0 {
		floor := []float32{f.Grid.Floor}
		f.applyGlobal(scales, first(parts[f.Global]))
		f.applyGlobal(floor, first(parts[f.Global]))
		f.Grid.Floor = floor[0]
	}
	return f.Grid, scales
}

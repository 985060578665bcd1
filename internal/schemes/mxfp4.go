package schemes

import (
	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

func init() { Register(MXFP4{}) }

// MXFP4 is gpt-oss's format: two E2M1 codes a byte, and a power of two for each 32 weights of a row.
type MXFP4 struct{}

func (MXFP4) String() string { return "MXFP4" }

// FromConfig implements Scheme.
func (m MXFP4) FromConfig(settings *pyjson.Object) (Scheme, error) {
	if Method(settings) != "mxfp4" {
		return nil, nil
	}
	return m, nil
}

var mxfp4Parts = []Part{
	{State: "codes", Suffix: "_blocks", DTypes: []tensor.DType{tensor.U8}, Tile: [2]int{1, 32}, Cells: [2]int{1, 16}, Grouped: true},
	{State: "scales", Suffix: "_scales", DTypes: []tensor.DType{tensor.U8}, Tile: [2]int{1, 32}, Cells: [2]int{1, 1}},
}

// Parts implements Scheme.
func (MXFP4) Parts() []Part { return mxfp4Parts }

// Decode implements Scheme.
func (MXFP4) Decode(dst tensor.Block, parts []tensor.Block, _ [2]int) error {
	return kernels.DecodeMXFP4(dst, parts[0], parts[1])
}

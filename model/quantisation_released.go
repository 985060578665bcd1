package model

import (
	"fmt"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/shard"
)

// This file keeps released names working. They describe the first two number formats, and nothing
// else here uses them; a new format adds nothing to this file.

// Method is a way of storing a matrix as codes and scales.
type Method string

// The methods, by their names in quantization_config.
const (
	FP8   Method = "fp8"   // E4M3 codes, and a scale for each block
	MXFP4 Method = "mxfp4" // two E2M1 codes a byte, and a power of two for each 32 inputs
)

// Quantisation says how a model's quantised matrices are stored. The zero value is none.
type Quantisation struct {
	Method Method
	// Block is the rows and columns that share one FP8 scale.
	Block [2]int
}

// Quantisation reads quantization_config, and refuses a method that cannot be decoded.
// A nil Config has none.
func (c *Config) Quantisation() (Quantisation, error) {
	set, err := c.Schemes()
	if len(set) == 0 {
		return Quantisation{}, err
	}
	method := Method(schemes.Method(c.quantisationSettings()))
	if method != FP8 && method != MXFP4 {
		return Quantisation{}, fmt.Errorf("a Quantisation cannot describe the quant_method %q; Model.Dequantised decodes it", method)
	}
	var fp8 schemes.FP8
	for i := 0; i < len(set) && fp8.Block == [2]int{}; i++ {
		fp8, _ = set[i].(schemes.FP8)
	}
	return Quantisation{method, fp8.Block}, nil
}

// Quantisation returns how the model's quantised tensors are stored, or the zero value if it has
// none, whatever its Config says.
func (m *Model) Quantisation() (Quantisation, error) {
	if !m.hasCodes() {
		return Quantisation{}, nil
	}
	if _, err := m.schemes(); err != nil {
		return Quantisation{}, err
	}
	return m.Config.Quantisation()
}

func (q Quantisation) scheme() schemes.Scheme {
	if q.Method == MXFP4 {
		return schemes.MXFP4{}
	}
	return schemes.FP8{Block: q.Block}
}

// Names returns the names of the two tensors that stand for a quantised one.
func (q Quantisation) Names(name string) (codes, scales string) {
	parts := q.scheme().Parts()
	return parts[0].Name(name), parts[1].Name(name)
}

// Decode returns the BF16 matrix that codes and scales stand for.
func (q Quantisation) Decode(codes, scales shard.Value) (shard.Value, error) {
	if q.Method == MXFP4 {
		return shard.DecodeMXFP4(codes, scales)
	}
	return shard.DecodeFP8(codes, scales, q.Block)
}

// Placements states what the tensor holds. If q is not the zero value, there are two placements:
// the codes, then the scales.
func (t Tensor) Placements(q Quantisation) []shard.Placement {
	if q.Method == "" {
		return t.PlacementsIn(nil)
	}
	return t.PlacementsIn(q.scheme())
}

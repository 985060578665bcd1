package shard

import (
	"fmt"

	"github.com/moeckpt/moeckpt/internal/schemes"
)

// This file keeps released names working. It is the only one in the package that names a number
// format; a new format adds nothing here.

// DecodeFP8 returns the BF16 matrix that block-scaled FP8 stands for. Blocks at the edges may be short.
func DecodeFP8(codes, scales Value, block [2]int) (Value, error) {
	if block[0] < 1 || block[1] < 1 {
		return nil, fmt.Errorf("FP8 blocks of %v; want positive sizes", block)
	}
	return Decode(schemes.FP8{Block: block}, codes, scales)
}

// DecodeMXFP4 returns the BF16 matrix [rows, 32n] for codes of shape [rows, 16n] and scales of shape [rows, n].
func DecodeMXFP4(codes, scales Value) (Value, error) { return Decode(schemes.MXFP4{}, codes, scales) }

// EncodeFP8 returns a matrix as FP8 codes, and the F32 scale of each block.
func EncodeFP8(v Value, block [2]int) (codes, scales Value) {
	parts := Encode(&Encoding{Scheme: schemes.FP8{Block: block}, Matrix: v})[0]
	return parts[0], parts[1]
}

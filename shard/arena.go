package shard

import (
	"sync"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/tensor"
)

// An arena hands out buffers from memory that is used again after each reset.
type arena struct {
	memory []byte
	used   int
}

var scratch = sync.Pool{New: func() any { return new(arena) }}

func (a *arena) take(size int) []byte {
	const cacheLine = 64
	start := arith.RoundUp(a.used, cacheLine)
	if a.used = start + size; a.used > len(a.memory) {
		// Buffers already handed out keep the old memory alive; after a reset the new serves them all.
		a.memory = make([]byte, a.used+min(a.used/8, windowBytes))
	}
	return a.memory[start:a.used:a.used]
}

func (a *arena) reset() { a.used = 0 }

// block returns a gapless block whose axes lie in the given order.
func (a *arena) block(dtype tensor.DType, shape tensor.Shape, order []int) tensor.Block {
	return tensor.Block{Data: a.take(shape.Elements() * dtype.Size()), DType: dtype, Shape: shape, Strides: packedStrides(shape, order)}
}

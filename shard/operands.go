package shard

import "github.com/moeckpt/moeckpt/tensor"

// The planner knows no kind of computed value. It asks each for what it needs, through these
// optional methods.
type (
	// A derived value is computed from others.
	derived interface{ Operands() []Value }
	// An ordered value is cheapest to read with its axes in some order, the outermost first.
	ordered interface{ order() []int }
	// A packed value may be several times the size of its stored operands. A tile then holds those,
	// and each window is computed in the cache from which it is written.
	packed interface {
		// packedIn returns the operands, the largest first, or nil if the value is not packed.
		packedIn() []*Stored
		// from returns the value within a box, computed from what hold returns for boxes of the operands.
		from(box tensor.Box, hold func(*Stored, tensor.Box) Value) Value
	}
)

// Views lists the stored views from which v is read, without replicas. It looks through a Value
// from another package if that has a method Operands() []Value.
func Views(v Value) []tensor.View {
	var views []tensor.View
	eachStored(v, func(s *Stored) {
		for _, chunk := range s.chunks {
			views = append(views, chunk.View)
		}
	})
	return views
}

func eachStored(v Value, yield func(*Stored)) {
	switch v := v.(type) {
	case *Stored:
		yield(v)
	case derived:
		for _, operand := range v.Operands() {
			eachStored(operand, yield)
		}
	}
}

// storedOrder lists the axes of v from the outermost to the one along which it is cheapest to read.
func storedOrder(v Value) []int {
	if o, ok := v.(ordered); ok {
		return o.order()
	}
	return rowMajor(len(v.Shape()))
}

func packedIn(v Value) []*Stored {
	if p, ok := v.(packed); ok {
		return p.packedIn()
	}
	return nil
}

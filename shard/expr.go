// Package shard owns the placement algebra and the planner. It knows nothing of models or frameworks.
//
// A layout says where things sit as expressions over logical parameters:
//
//	Concat(0, Split(gate, 0, rank, ranks), Split(up, 0, rank, ranks))
//
// The one statement serves both directions. A Binder reads it from right to left, turning stored
// tensors into the Values of the parameters; NewPlan reads it from left to right, turning Values
// into the reads and writes that fill the target's files. Replication needs no operator: it is
// one expression placed twice.
package shard

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// Expr is a tensor made of parts of logical parameters. An operator that cannot be applied returns
// an Expr that holds the error, and so does every expression built on it.
type Expr struct {
	shape tensor.Shape
	node  node
	err   error
}

// Shape returns the shape of the expression, or nil if it holds an error.
func (e Expr) Shape() tensor.Shape { return e.shape }

// Err returns the first error met in building the expression.
func (e Expr) Err() error { return e.err }

// Invalid returns an expression that holds err.
func Invalid(err error) Expr { return Expr{err: err} }

func invalidf(format string, args ...any) Expr { return Invalid(fmt.Errorf(format, args...)) }

// Param is the whole of a logical parameter.
func Param(name string, shape tensor.Shape) Expr {
	return Expr{shape: shape, node: &param{name: name, shape: shape}}
}

// Literal is data of the layout's own, such as each shard's offset: written, but ignored when read.
func Literal(block tensor.Block) Expr {
	return Expr{shape: block.Shape, node: &param{name: "a literal", shape: block.Shape, literal: Constant(block)}}
}

// Zeros is padding: zero when written, ignored when read.
func Zeros(shape tensor.Shape) Expr { return Expr{shape: shape, node: zeros{}} }

// Slice takes size indices of an axis, from start on.
func Slice(e Expr, axis, start, size int) Expr {
	if err := e.checkAxis(axis); err != nil {
		return Invalid(err)
	}
	if start < 0 || size < 0 || start+size > e.shape[axis] {
		return invalidf("range %d:%d lies outside axis %d of shape %v", start, start+size, axis, e.shape)
	}
	if size == e.shape[axis] {
		return e
	}
	return Expr{shape: resized(e.shape, axis, size), node: &slice{e, axis, start}}
}

// Split takes one rank's share of an axis that is cut into equal parts.
func Split(e Expr, axis, rank, ranks int) Expr {
	if err := e.checkAxis(axis); err != nil {
		return Invalid(err)
	}
	if ranks < 1 || e.shape[axis]%ranks != 0 {
		return invalidf("%d ranks do not divide axis %d of shape %v", ranks, axis, e.shape)
	}
	size := e.shape[axis] / ranks
	return Slice(e, axis, rank*size, size)
}

// SplitUneven takes one rank's share of an axis that is dealt out in units of multiple.
// The first ranks take one unit more than the rest, and a rank may get none.
func SplitUneven(e Expr, axis, rank, ranks, multiple int) Expr {
	if err := e.checkAxis(axis); err != nil {
		return Invalid(err)
	}
	if ranks < 1 || multiple < 1 || e.shape[axis]%multiple != 0 {
		return invalidf("axis %d of shape %v cannot be dealt to %d ranks in multiples of %d", axis, e.shape, ranks, multiple)
	}
	units := e.shape[axis] / multiple
	start := func(rank int) int { return multiple * (rank*(units/ranks) + min(rank, units%ranks)) }
	return Slice(e, axis, start(rank), start(rank+1)-start(rank))
}

// Pad lengthens an axis to size with Zeros at its end.
func Pad(e Expr, axis, size int) Expr {
	if err := e.checkAxis(axis); err != nil {
		return Invalid(err)
	}
	switch missing := size - e.shape[axis]; {
	case missing < 0:
		return invalidf("axis %d of shape %v is longer than its padded size %d", axis, e.shape, size)
	case missing == 0:
		return e
	default:
		return Concat(axis, e, Zeros(resized(e.shape, axis, missing)))
	}
}

// Concat joins parts end to end along an axis.
func Concat(axis int, parts ...Expr) Expr {
	if err := checkParts(parts, axis, false); err != nil {
		return Invalid(err)
	}
	if len(parts) == 1 {
		return parts[0]
	}
	starts := make([]int, len(parts)+1)
	for i, part := range parts {
		starts[i+1] = starts[i] + part.shape[axis]
	}
	return Expr{shape: resized(parts[0].shape, axis, starts[len(parts)]), node: &concat{slices.Clone(parts), starts, axis}}
}

// Stack joins parts of one shape along a new first axis.
func Stack(parts ...Expr) Expr {
	if err := checkParts(parts, noAxis, true); err != nil {
		return Invalid(err)
	}
	return Expr{shape: append(tensor.Shape{len(parts)}, parts[0].shape...), node: &stack{slices.Clone(parts)}}
}

// Interleave alternates parts of one shape along an axis: index i of part k lands at i*len(parts) + k.
func Interleave(axis int, parts ...Expr) Expr {
	if err := checkParts(parts, axis, true); err != nil {
		return Invalid(err)
	}
	shape := parts[0].shape
	return Expr{shape: resized(shape, axis, shape[axis]*len(parts)), node: &interleave{slices.Clone(parts), axis}}
}

// Transpose swaps the last two axes.
func Transpose(e Expr) Expr {
	if e.err != nil {
		return e
	}
	if len(e.shape) < 2 {
		return invalidf("shape %v has no two axes to transpose", e.shape)
	}
	return Expr{shape: swapLast(e.shape), node: &transpose{e}}
}

// Reshape declares another shape for the row-major elements of e. The result can be stored or
// stacked, but not cut: its parts would not be boxes of the parameters. See Flatten.
func Reshape(e Expr, shape tensor.Shape) Expr {
	if e.err != nil || e.shape.Equal(shape) {
		return e
	}
	if shape.Elements() != e.shape.Elements() {
		return invalidf("shape %v cannot be reshaped to %v", e.shape, shape)
	}
	return Expr{shape: shape, node: &reshape{e, shape}}
}

// Part takes a box of e, such as one chunk of a distributed tensor.
func Part(e Expr, box tensor.Box) Expr {
	if e.err == nil && !box.Inside(e.shape) {
		return invalidf("box %v lies outside shape %v", box, e.shape)
	}
	for axis := range box.Start {
		e = Slice(e, axis, box.Start[axis], box.Size[axis])
	}
	return e
}

func (e Expr) checkAxis(axis int) error {
	if e.err == nil && (axis < 0 || axis >= len(e.shape)) {
		return fmt.Errorf("shape %v has no axis %d", e.shape, axis)
	}
	return e.err
}

const noAxis = -1 << 31

// checkParts requires the parts to agree on every other axis, and on axis too if alike is set.
func checkParts(parts []Expr, axis int, alike bool) error {
	if len(parts) == 0 {
		return fmt.Errorf("nothing to join")
	}
	first := parts[0].shape
	for _, part := range parts {
		err := part.err
		if axis != noAxis {
			err = part.checkAxis(axis)
		}
		if err != nil {
			return err
		}
		fits := len(part.shape) == len(first)
		for a := 0; fits && a < len(first); a++ {
			fits = part.shape[a] == first[a] || a == axis && !alike
		}
		if !fits {
			return fmt.Errorf("shapes %v and %v cannot be joined", first, part.shape)
		}
	}
	return nil
}

func resized[S ~[]int](values S, axis, value int) S {
	values = slices.Clone(values)
	values[axis] = value
	return values
}

func swapLast[S ~[]int](values S) S {
	values = slices.Clone(values)
	last := len(values) - 1
	values[last-1], values[last] = values[last], values[last-1]
	return values
}

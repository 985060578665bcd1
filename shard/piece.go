package shard

import (
	"errors"
	"fmt"
	"sort"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/tensor"
)

// A piece pairs a box of a parameter with a strided region of whatever holds an expression.
// On the way down an expression, the box is in the coordinates of the node being visited.
type piece struct {
	param   *param // nil for padding
	box     tensor.Box
	offset  int   // of the box's first element, in elements
	strides []int // for each axis of the box
}

// A node maps the region that holds a box of itself to the regions that hold its operands.
type node interface {
	visit(p piece, emit func(piece) error) error
}

// pieces flattens a box of e that is held with the given strides.
func (e Expr) pieces(box tensor.Box, strides []int, emit func(piece) error) error {
	switch {
	case e.err != nil:
		return e.err
	case e.node == nil:
		return errors.New("the expression is empty")
	case box.Size.Elements() == 0:
		return nil
	}
	return e.node.visit(piece{box: box, strides: strides}, emit)
}

// params calls yield for each parameter that e mentions, even one of which it takes no element.
func (e Expr) params(yield func(*param)) {
	var operands []Expr
	switch n := e.node.(type) {
	case *param:
		yield(n)
	case *slice:
		n.of.params(yield)
	case *transpose:
		n.of.params(yield)
	case *reshape:
		n.of.params(yield)
	case *flat:
		n.of.params(yield)
	case *concat:
		operands = n.parts
	case *stack:
		operands = n.parts
	case *interleave:
		operands = n.parts
	}
	for _, operand := range operands {
		operand.params(yield)
	}
}

type param struct {
	name    string
	shape   tensor.Shape
	literal Value // nil unless the parameter is a Literal
}

func (n *param) visit(p piece, emit func(piece) error) error {
	p.param = n
	return emit(p)
}

type zeros struct{}

func (zeros) visit(p piece, emit func(piece) error) error { return emit(p) }

type slice struct {
	of          Expr
	axis, start int
}

func (n *slice) visit(p piece, emit func(piece) error) error {
	p.box.Start = resized(p.box.Start, n.axis, p.box.Start[n.axis]+n.start)
	return n.of.node.visit(p, emit)
}

type concat struct {
	parts  []Expr
	starts []int // of each part, and the end of the last
	axis   int
}

func (n *concat) visit(p piece, emit func(piece) error) error {
	from, to := p.box.Start[n.axis], p.box.End(n.axis)
	for i := sort.SearchInts(n.starts, from+1) - 1; i < len(n.parts) && n.starts[i] < to; i++ {
		start, end := max(from, n.starts[i]), min(to, n.starts[i+1])
		if start == end {
			continue
		}
		part := p
		part.box = p.box.With(n.axis, start-n.starts[i], end-start)
		part.offset += (start - from) * p.strides[n.axis]
		if err := n.parts[i].node.visit(part, emit); err != nil {
			return err
		}
	}
	return nil
}

type stack struct{ parts []Expr }

func (n *stack) visit(p piece, emit func(piece) error) error {
	part := piece{box: tensor.Box{Start: p.box.Start[1:], Size: p.box.Size[1:]}, strides: p.strides[1:]}
	for i := range p.box.Size[0] {
		part.offset = p.offset + i*p.strides[0]
		if err := n.parts[p.box.Start[0]+i].node.visit(part, emit); err != nil {
			return err
		}
	}
	return nil
}

type interleave struct {
	parts []Expr
	axis  int
}

func (n *interleave) visit(p piece, emit func(piece) error) error {
	count, from, to := len(n.parts), p.box.Start[n.axis], p.box.End(n.axis)
	strides := resized(p.strides, n.axis, p.strides[n.axis]*count)
	for first := from; first < min(from+count, to); first++ {
		part := piece{
			box:     p.box.With(n.axis, first/count, arith.CeilDiv(to-first, count)),
			offset:  p.offset + (first-from)*p.strides[n.axis],
			strides: strides,
		}
		if err := n.parts[first%count].node.visit(part, emit); err != nil {
			return err
		}
	}
	return nil
}

type transpose struct{ of Expr }

func (n *transpose) visit(p piece, emit func(piece) error) error {
	p.box = tensor.Box{Start: swapLast(p.box.Start), Size: swapLast(p.box.Size)}
	p.strides = swapLast(p.strides)
	return n.of.node.visit(p, emit)
}

type reshape struct {
	of    Expr
	shape tensor.Shape
}

func (n *reshape) visit(p piece, emit func(piece) error) error {
	if !p.box.Size.Equal(n.shape) || !(tensor.Block{Shape: n.shape, Strides: p.strides}).Contiguous() {
		return fmt.Errorf("shape %v is a reshape of %v, so it must be stored whole and contiguous", n.shape, n.of.shape)
	}
	p.box, p.strides = tensor.Whole(n.of.shape), n.of.shape.Strides()
	return n.of.node.visit(p, emit)
}

// part returns the piece that holds a box within p's.
func (p piece) part(box tensor.Box) piece {
	for axis, start := range box.Start {
		p.offset += (start - p.box.Start[axis]) * p.strides[axis]
	}
	p.box = box
	return p
}

// in returns the piece's region of a block that holds the expression.
func (p piece) in(holder tensor.Block) tensor.Block {
	return tensor.Block{Data: holder.Data[p.offset*holder.DType.Size():], DType: holder.DType, Shape: p.box.Size, Strides: p.strides}
}

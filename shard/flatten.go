package shard

import "github.com/moeckpt/moeckpt/tensor"

// Flatten returns the row-major elements of e as a vector. Unlike a Reshape it can be cut anywhere,
// as the flat buffers of optimizers are.
func Flatten(e Expr) Expr {
	if e.err != nil || len(e.shape) == 1 {
		return e
	}
	if n, ok := e.node.(*reshape); ok {
		return Flatten(n.of)
	}
	return Expr{shape: tensor.Shape{e.shape.Elements()}, node: &flat{e}}
}

type flat struct{ of Expr }

// visit covers the range with the largest boxes that fit: the rest of a row, whole rows, the start of a row.
func (n *flat) visit(p piece, emit func(piece) error) error {
	shape, step := n.of.shape, p.strides[0]
	spans, strides := shape.Strides(), shape.Strides()
	for axis := range strides {
		strides[axis] *= step
	}
	for at, end := p.box.Start[0], p.box.End(0); at < end; {
		box, cut := tensor.Box{Start: make([]int, len(shape)), Size: make(tensor.Shape, len(shape))}, false
		for axis, span := range spans {
			box.Start[axis] = at / span % shape[axis]
			switch {
			case cut:
				box.Size[axis] = shape[axis]
			case at%span == 0 && end-at >= span:
				box.Size[axis], cut = min((end-at)/span, shape[axis]-box.Start[axis]), true
			default:
				box.Size[axis] = 1
			}
		}
		if err := n.of.node.visit(piece{box: box, offset: p.offset + (at-p.box.Start[0])*step, strides: strides}, emit); err != nil {
			return err
		}
		at += box.Size.Elements()
	}
	return nil
}

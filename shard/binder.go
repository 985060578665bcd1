package shard

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// Placement says what one stored tensor holds.
type Placement struct {
	Name string
	Expr Expr
	// DType, if set, is the type in which to write the tensor. It must hold the parameters' types
	// without loss. Reading takes whatever type is stored.
	DType tensor.DType
}

// Binder collects stored tensors and their placements, and returns the parameters that they hold.
// The zero value is ready to use.
type Binder struct{ params map[string]*boundParam }

type boundParam struct {
	shape  tensor.Shape
	chunks []Chunk
}

// Bind pairs the tensors of one place, such as a rank's file, with their placements. Each must have
// its partner, so that nothing is lost: first take out the tensors that are carried or dropped.
func (b *Binder) Bind(where string, tensors map[string]*Stored, placements []Placement) error {
	placed := make(map[string]bool, len(placements))
	for _, p := range placements {
		stored, ok := tensors[p.Name]
		switch {
		case p.Expr.err != nil:
			return fmt.Errorf("%s: %s: %w", where, p.Name, p.Expr.err)
		case !ok:
			return fmt.Errorf("%s: %s is missing; want shape %v", where, p.Name, p.Expr.shape)
		case placed[p.Name]:
			return fmt.Errorf("%s: %s is placed twice", where, p.Name)
		}
		placed[p.Name] = true
		if err := b.bind(stored, p.Expr); err != nil {
			return fmt.Errorf("%s: %s: %w", stored.fileName(where), p.Name, err)
		}
	}
	if len(placed) == len(tensors) {
		return nil
	}
	unknown := slices.DeleteFunc(slices.Sorted(maps.Keys(tensors)), func(name string) bool { return placed[name] })
	return fmt.Errorf("%s: %s has no place in this architecture (%d such tensors)", where, unknown[0], len(unknown))
}

func (b *Binder) bind(stored *Stored, e Expr) error {
	if !stored.shape.Equal(e.shape) {
		return fmt.Errorf("shape %v, want %v", stored.shape, e.shape)
	}
	if b.params == nil {
		b.params = map[string]*boundParam{}
	}
	var err error
	e.params(func(p *param) {
		if p.literal != nil {
			return
		}
		bound := b.params[p.name]
		if bound == nil {
			bound = &boundParam{shape: p.shape}
			b.params[p.name] = bound
		}
		if !bound.shape.Equal(p.shape) {
			err = fmt.Errorf("%s is placed with shapes %v and %v", p.name, bound.shape, p.shape)
		} else if p.shape.Elements() == 0 && len(stored.chunks) > 0 {
			// An empty parameter has no piece, but needs a chunk to give it a dtype.
			view := stored.chunks[0].View
			view.Shape, view.Strides = p.shape, p.shape.Strides()
			bound.chunks = []Chunk{{tensor.Whole(p.shape), view}}
		}
	})
	for _, chunks := range [][]Chunk{stored.chunks, stored.replicas} {
		for i := 0; err == nil && i < len(chunks); i++ {
			err = b.bindChunk(chunks[i], e)
		}
	}
	return err
}

func (b *Binder) bindChunk(chunk Chunk, e Expr) error {
	return e.pieces(chunk.Box, chunk.View.Strides, func(p piece) error {
		if p.param != nil && p.param.literal == nil {
			view := chunk.View
			view.Offset += int64(p.offset * view.DType.Size())
			view.Shape, view.Strides = p.box.Size, p.strides
			bound := b.params[p.param.name]
			bound.chunks = append(bound.chunks, Chunk{p.box, view})
		}
		return nil
	})
}

// Values returns each parameter that was placed, as a *Stored, having proved that all of it is there.
// A part that was placed more than once is read from its first place; the others are its replicas.
func (b *Binder) Values() (Values, error) {
	values := make(Values, len(b.params))
	var failed string
	var failure error
	for name, bound := range b.params {
		stored, err := NewStored(bound.shape, bound.chunks)
		if err != nil && (failure == nil || name < failed) {
			failed, failure = name, err
		}
		values[name] = stored
	}
	if failure != nil {
		return nil, fmt.Errorf("%s: %w", failed, failure)
	}
	return values, nil
}

package shard

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// RoundsTo returns master, with a proof: reading fails at an element that does not round, to nearest
// even, to the same element of weight. A plan that writes both reads each only once.
func RoundsTo(master, weight Value) Value { return &rounding{master, weight} }

type rounding struct {
	Value
	weight Value
}

func (r *rounding) Operands() []Value { return []Value{r.Value, r.weight} }
func (r *rounding) order() []int      { return storedOrder(r.Value) }

func (r *rounding) Read(box tensor.Box, dst tensor.Block) error {
	return readThrough(r.Value, r.DType(), box, func(at tensor.Box, block tensor.Block) error {
		if err := r.prove(at, held{r.Value, []part{{box: at, block: block}}}, r.weight); err != nil {
			return err
		}
		return kernels.Copy(dst.Slice(at.Within(box)), block)
	})
}

// prove checks a box. master and weight stand for r's own, and may be in memory already.
func (r *rounding) prove(box tensor.Box, master, weight Value) error {
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	dtype, order := r.weight.DType(), r.order()
	for at := range tiles(box, bandShape(box.Size, order, windowBytes/4/dtype.Size())) {
		memory.reset()
		rounded, stored := memory.block(dtype, at.Size, order), memory.block(dtype, at.Size, order)
		if err := master.Read(at, rounded); err != nil {
			return err
		}
		if err := weight.Read(at, stored); err != nil {
			return err
		}
		if !bytes.Equal(rounded.Data, stored.Data) {
			if err := r.mismatch(at, rounded, stored); err != nil {
				return err
			}
		}
	}
	return nil
}

// mismatch describes the first element in which two packed blocks differ. The bits of a NaN do not count.
func (r *rounding) mismatch(box tensor.Box, rounded, stored tensor.Block) error {
	floats := func(b tensor.Block) []float32 {
		return kernels.Floats(tensor.BlockOf(b.Data, b.DType, tensor.Shape{box.Size.Elements()}))
	}
	weights := floats(stored)
	for i, x := range floats(rounded) {
		if w := weights[i]; x == w || x != x && w != w {
			continue
		}
		element := tensor.Box{Start: slices.Clone(box.Start), Size: slices.Repeat(tensor.Shape{1}, len(box.Start))}
		for axis := range element.Start {
			element.Start[axis] += i / stored.Strides[axis] % box.Size[axis]
		}
		return fmt.Errorf("at %v the master weight%s rounds to %v, but the weight%s is %v; "+
			"the optimizer's state is of other weights, or is not laid out as the checkpoint's settings say",
			element.Start, storedIn(r.Value, element), x, storedIn(r.weight, element), weights[i])
	}
	return nil
}

func storedIn(v Value, element tensor.Box) string {
	if stored, ok := v.(*Stored); ok {
		for chunk := range stored.within(element) {
			return fmt.Sprintf(" (%v)", chunk.View)
		}
	}
	return ""
}

// storedRounding returns the stored operands of a value made by RoundsTo, or nils.
func storedRounding(v Value) (master, weight *Stored) {
	if r, ok := v.(*rounding); ok {
		master, _ = r.Value.(*Stored)
		if weight, _ = r.weight.(*Stored); master != nil && weight != nil {
			return master, weight
		}
	}
	return nil, nil
}

// roundingSpans join each master with its weight, so that the two are cut into the same tiles.
func roundingSpans(flows []*flow) (spans []span) {
	masters := map[*Stored]int{}
	for i, f := range flows {
		if _, weight := storedRounding(f.value); weight != nil {
			masters[weight] = i
		}
	}
	for i, f := range flows {
		weight, _ := f.value.(*Stored)
		if master, ok := masters[weight]; ok {
			spans = append(spans, span{weight, 0, 1, master}, span{weight, 0, 1, i})
		}
	}
	return spans
}

// proveRoundings checks the masters that a tile has loaded. It reads a weight only if the tile does not
// hold it, as when another part writes it.
func (g *group) proveRoundings(tile tensor.Box, sources []loaded) error {
	for i, f := range g.flows {
		master, stored := storedRounding(f.value)
		if master == nil || sources[i].parts == nil {
			continue
		}
		box, _ := f.needs(tile)
		weight := Value(stored)
		for j, other := range g.flows {
			if s, _ := other.value.(*Stored); s == stored {
				if has, loaded := other.needs(tile); loaded && box.Within(has).Inside(has.Size) {
					weight = held{stored, sources[j].parts}
				}
			}
		}
		if err := f.value.(*rounding).prove(box, held{master, sources[i].parts}, weight); err != nil {
			return fmt.Errorf("%s: %w", f.name, err)
		}
	}
	return nil
}

package shard

import (
	"fmt"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/tensor"
)

// The codes and the scales of a matrix are cut into the tiles of the matrix itself, and form one group. So
// each tile of weights is read and encoded once.

// tiled returns the flow's value if that is a part of an Encoding with cells for each tile, or nil.
func (f *flow) tiled() *encoded {
	if e, ok := f.value.(*encoded); ok && !e.parts[e.index].Global() {
		return e
	}
	return nil
}

// frame returns the value whose shape and order decide the flow's tiles.
func (f *flow) frame() Value {
	if e := f.tiled(); e != nil {
		return e.Matrix
	}
	return f.value
}

// under returns the box of the flow's value that belongs to a tile of its frame.
func (f *flow) under(tile tensor.Box) tensor.Box {
	if e := f.tiled(); e != nil {
		return e.cellsOf(tile)
	}
	return tile
}

// encodingSpans join the parts of each Encoding.
func encodingSpans(flows []*flow) (spans []span) {
	for i, f := range flows {
		if e := f.tiled(); e != nil {
			spans = append(spans, span{e.Encoding, 0, 1, i})
		}
	}
	return spans
}

// alignToSchemes grows the group's tile to whole tiles of its schemes, and reports whether it has any.
func (g *group) alignToSchemes() (found bool) {
	for _, f := range g.flows {
		if e := f.tiled(); e != nil {
			for axis, size := range schemes.Tile(e.Scheme, g.shape) {
				g.tile[axis], found = arith.RoundUp(g.tile[axis], size), true
			}
		}
	}
	return found
}

// encodings holds the parts of the tile that is being loaded.
type encodings map[*Encoding][]part

func (done encodings) load(f *flow, tile tensor.Box, memory *arena) ([]part, error) {
	e := f.tiled()
	if done[e.Encoding] == nil {
		cells, rounded, err := e.compute(tile, memory)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", f.name, err)
		}
		done[e.Encoding] = cells
		e.mu.Lock()
		e.rounded.Add(rounded)
		e.mu.Unlock()
	}
	return done[e.Encoding][e.index:][:1], nil
}

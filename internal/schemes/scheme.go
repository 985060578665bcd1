// Package schemes owns the number formats in which a matrix may be stored. Each is one file that
// implements Scheme and registers itself. A scheme works on blocks in memory: shard streams it, and
// model and layouts/hf name and place its parts.
package schemes

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/tensor"
)

// Scheme is a way of storing a matrix [out, in] as several tensors. Schemes are comparable.
type Scheme interface {
	// String names the format in messages.
	String() string
	// FromConfig returns the scheme with the settings of a quantization_config, or nil if that does
	// not describe this format.
	FromConfig(settings *pyjson.Object) (Scheme, error)
	// Parts lists the stored tensors. The first holds the codes.
	Parts() []Part
	// Decode fills dst with the BF16 values of whole tiles of the codes. Each part holds the cells
	// that dst touches, and at is where dst begins in the matrix.
	Decode(dst tensor.Block, parts []tensor.Block, at [2]int) error
}

// Encoder is a Scheme that can also be written.
type Encoder interface {
	Scheme
	// Encode fills the parts from src, which is made of whole Tiles unless it ends the matrix.
	// The codes have no Data if only another part is wanted.
	Encode(parts []tensor.Block, src tensor.Block) error
	// Config returns the quantization_config, given the modules that stay unquantised.
	Config(plainModules []string) *pyjson.Object
}

// Part is one of the tensors that stand for a matrix. It is itself a matrix, with Cells elements for
// each Tile of weights. Tiles at the edges may be short, but not those of the codes.
type Part struct {
	// State tells the part from the others in a model's values. The first part's is "codes".
	State string
	// Suffix follows the name of the weight's tensor.
	Suffix string
	// DTypes lists the types in which it may be stored. The first is written.
	DTypes []tensor.DType
	// A size of 0 in Tile is the whole axis.
	Tile, Cells [2]int
	// Grouped stores each tile of a row on an axis of its own, as [rows, tiles, cells].
	Grouped bool
	// Fixed, if not nil, is the stored shape of a part with one tile, such as a global scale.
	Fixed tensor.Shape
}

// Name returns the part's name, given that of the weight.
func (p Part) Name(weight string) string { return weight + p.Suffix }

// Weight is the inverse of Name, and reports whether the name could be this part's.
func (p Part) Weight(name string) (string, bool) { return strings.CutSuffix(name, p.Suffix) }

// Accepts reports whether the part may be stored in a type.
func (p Part) Accepts(dtype tensor.DType) bool { return slices.Contains(p.DTypes, dtype) }

// TileOf returns the part's Tile in a matrix of some shape.
func (p Part) TileOf(matrix tensor.Shape) [2]int {
	tile := p.Tile
	for axis := range tile {
		if tile[axis] == 0 {
			tile[axis] = max(matrix[axis], 1)
		}
	}
	return tile
}

// Box returns the cells that a box of a matrix touches.
func (p Part) Box(weights tensor.Box, matrix tensor.Shape) tensor.Box {
	box := tensor.Box{Start: make([]int, 2), Size: make(tensor.Shape, 2)}
	for axis, size := range p.TileOf(matrix) {
		first, end := weights.Start[axis]/size, (weights.End(axis)+size-1)/size
		box.Start[axis], box.Size[axis] = first*p.Cells[axis], (end-first)*p.Cells[axis]
	}
	return box
}

// Shape returns the shape of the part of a matrix.
func (p Part) Shape(matrix tensor.Shape) tensor.Shape {
	tile := p.TileOf(matrix)
	return tensor.Shape{(matrix[0] + tile[0] - 1) / tile[0] * p.Cells[0], (matrix[1] + tile[1] - 1) / tile[1] * p.Cells[1]}
}

// Fold returns the shape in which a file holds a part of some Shape.
func (p Part) Fold(shape tensor.Shape) tensor.Shape {
	switch {
	case p.Fixed != nil:
		return p.Fixed
	case p.Grouped:
		return tensor.Shape{shape[0], shape[1] / p.Cells[1], p.Cells[1]}
	}
	return shape
}

// Unfold is the inverse of Fold. It keeps any axes in front, such as that of stacked experts.
func (p Part) Unfold(stored tensor.Shape) tensor.Shape {
	switch n := len(stored); {
	case p.Fixed != nil && n >= len(p.Fixed):
		return append(slices.Clone(stored[:n-len(p.Fixed)]), p.Cells[:]...)
	case p.Grouped && n >= 2:
		return append(slices.Clone(stored[:n-2]), stored[n-2]*stored[n-1])
	}
	return stored
}

// Tile returns the least block of a matrix that shares no cell of any part with its neighbours.
func Tile(s Scheme, matrix tensor.Shape) (tile [2]int) {
	for _, part := range s.Parts() {
		own := part.TileOf(matrix)
		tile = [2]int{max(tile[0], own[0]), max(tile[1], own[1])}
	}
	return tile
}

// Packed reports whether an element of the codes holds several weights of a row. Such codes cannot be transposed.
func Packed(s Scheme) bool {
	codes := s.Parts()[0]
	return codes.Tile[1] > codes.Cells[1]
}

// CheckShape fails unless the scheme can hold a weight of this shape.
func CheckShape(s Scheme, weight tensor.Shape) error {
	if tile := s.Parts()[0].Tile; len(weight) != 2 || weight[0]%tile[0] != 0 || weight[1]%tile[1] != 0 {
		return fmt.Errorf("a weight of shape %v cannot be stored as %v", weight, s)
	}
	return nil
}

// Matrix returns the shape of the matrix that some tensors stand for, having checked that they fit each other.
func Matrix(s Scheme, stored []tensor.Info) (tensor.Shape, error) {
	parts, codes := s.Parts(), stored[0]
	if len(codes.Shape) != 2 {
		return nil, fmt.Errorf("codes of shape %v are no %v matrix", codes.Shape, s)
	}
	matrix := tensor.Shape{codes.Shape[0] / parts[0].Cells[0] * parts[0].Tile[0], codes.Shape[1] / parts[0].Cells[1] * parts[0].Tile[1]}
	for i, part := range parts {
		if want := part.Shape(matrix); !part.Accepts(stored[i].DType) || !stored[i].Shape.Equal(want) {
			return nil, fmt.Errorf("the %s are %v of shape %v, want %v of shape %v for %v in blocks of %v",
				part.State, stored[i].DType, stored[i].Shape, part.DTypes[0], want, s, Tile(s, matrix))
		}
	}
	return matrix, nil
}

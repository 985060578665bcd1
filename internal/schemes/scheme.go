// Package schemes owns the number formats in which a matrix may be stored. Each is one file that
// implements Scheme, and each quant_method is one file, config_METHOD.go, that reads a quantization_config
// as a Set of them. A scheme works on blocks in memory: shard streams it, and model and layouts/hf name
// and place its parts.
package schemes

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/tensor"
)

// Scheme is a way of storing a matrix [out, in] as several tensors. Schemes are comparable.
type Scheme interface {
	// String names the format in messages.
	String() string
	// Parts lists the stored tensors: the codes, their scales, and any others.
	Parts() []Part
	// Decode fills dst with the BF16 values of whole tiles of the codes. Each part holds the cells
	// that dst touches, and at is where dst begins in the matrix.
	Decode(dst tensor.Block, parts []tensor.Block, at [2]int) error
	// Encode fills the parts from src, which is made of whole Tiles unless it ends the matrix. The Global
	// parts are filled already. The rows of every block are dense. It returns the Distance from src to what
	// Decode would give if it has measured that on the way, and otherwise nil.
	Encode(parts []tensor.Block, src tensor.Block) (*Error, error)
	// Formula states what Decode computes.
	Formula() Formula
}

// WithGlobals is a Scheme that may have Global parts.
type WithGlobals interface {
	// FillGlobals fills them for a matrix. largest returns the greatest magnitude that they must serve,
	// at the cost of a pass over the weights.
	FillGlobals(parts []tensor.Block, matrix tensor.Shape, largest func() (float32, error)) error
	// Reach returns the greatest magnitude for which filled parts were made, or 0 if they depend on none.
	Reach(parts []tensor.Block) float32
}

// Variant is a Scheme that libraries round in several ways, of which the config says nothing.
type Variant interface {
	// Like returns the scheme that rounds as the maker of some codes did.
	Like(codes []byte) Scheme
}

// Maker is a library, whose names and rounding a scheme follows.
type Maker int

// The makers.
const (
	// Original is whoever first published a model in the format: DeepSeek for FP8, OpenAI for MXFP4.
	Original Maker = iota
	CompressedTensors
	ModelOpt
	DeepSeekV4
)

// Part is one of the tensors that stand for a matrix. It is itself a matrix, with Cells elements for
// each Tile of weights. Tiles at the edges may be short, but not those of the codes.
type Part struct {
	// State tells the part from the others in a model's values, and from those of other names or
	// shapes that one config allows. The first part's is "codes".
	State string
	// Suffix follows the name of the weight's tensor. One that begins with a dot replaces ".weight".
	Suffix string
	// DTypes lists the types in which it may be stored. The first is written.
	DTypes []tensor.DType
	// A size of 0 in Tile is the whole axis.
	Tile, Cells [2]int
	// Grouped stores each tile of a row on an axis of its own, as [rows, tiles, cells].
	Grouped bool
	// Fixed is the stored shape of a Global part. In a stack of experts it stays a matrix.
	Fixed tensor.Shape
}

const weightLeaf = ".weight"

// Name returns the part's name, given that of the weight.
func (p Part) Name(weight string) string {
	if strings.HasPrefix(p.Suffix, ".") {
		weight = strings.TrimSuffix(weight, weightLeaf)
	}
	return weight + p.Suffix
}

// Weight is the inverse of Name, and reports whether the name could be this part's.
func (p Part) Weight(name string) (string, bool) {
	weight, ok := strings.CutSuffix(name, p.Suffix)
	if ok && strings.HasPrefix(p.Suffix, ".") {
		weight += weightLeaf
	}
	return weight, ok
}

// Global reports whether the part has one tile, the whole matrix.
func (p Part) Global() bool { return p.Fixed != nil }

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
		first, end := weights.Start[axis]/size, arith.CeilDiv(weights.End(axis), size)
		box.Start[axis], box.Size[axis] = first*p.Cells[axis], (end-first)*p.Cells[axis]
	}
	return box
}

// Shape returns the shape of the part of a matrix.
func (p Part) Shape(matrix tensor.Shape) tensor.Shape {
	return p.Box(tensor.Whole(matrix), matrix).Size
}

// Fold returns the shape in which a file holds a part of some Shape, by itself or in a stack.
func (p Part) Fold(shape tensor.Shape, stacked bool) tensor.Shape {
	switch {
	case p.Global() && !stacked:
		return p.Fixed
	case p.Grouped:
		return tensor.Shape{shape[0], shape[1] / p.Cells[1], p.Cells[1]}
	}
	return shape
}

// Unfold is the inverse of Fold. It keeps any axes in front, such as that of stacked experts.
func (p Part) Unfold(stored tensor.Shape) tensor.Shape {
	switch n := len(stored); {
	case p.Global() && stored.Equal(p.Fixed):
		return p.Cells[:]
	case p.Grouped && n >= 3:
		return append(slices.Clone(stored[:n-2]), stored[n-2]*stored[n-1])
	}
	return stored
}

// Tile returns the least block of a matrix that shares no cell with its neighbours, but those of Global parts.
func Tile(s Scheme, matrix tensor.Shape) (tile [2]int) {
	for _, part := range s.Parts() {
		if own := part.TileOf(matrix); !part.Global() {
			tile = [2]int{max(tile[0], own[0]), max(tile[1], own[1])}
		}
	}
	return tile
}

// Packed reports whether the codes come in groups along a row. Such codes cannot be transposed.
func Packed(s Scheme) bool { return s.Parts()[0].Tile[1] > 1 }

// CheckShape fails unless the scheme can hold a weight of this shape.
func CheckShape(s Scheme, weight tensor.Shape) error {
	if len(weight) != 2 {
		return fmt.Errorf("a weight of shape %v cannot be stored as %v", weight, s)
	}
	if group := s.Parts()[0].Tile[1]; weight[1]%group != 0 {
		return fmt.Errorf("a weight of shape %v cannot be stored as %v: its groups of %d do not divide the width %d", weight, s, group, weight[1])
	}
	return nil
}

// Matrix returns the shape of the matrix that some tensors stand for, having checked that they fit each other.
func Matrix(s Scheme, stored []tensor.Info) (tensor.Shape, error) {
	parts, codes := s.Parts(), stored[0]
	if len(codes.Shape) != 2 {
		return nil, fmt.Errorf("codes of shape %v are no %v matrix", codes.Shape, s)
	}
	matrix := tensor.Shape{codes.Shape[0], codes.Shape[1] * parts[0].Tile[1] / parts[0].Cells[1]}
	if err := CheckShape(s, matrix); err != nil {
		return nil, err
	}
	for i, part := range parts {
		if want := part.Shape(matrix); !part.Accepts(stored[i].DType) || !stored[i].Shape.Equal(want) {
			return nil, fmt.Errorf("the %s are %v of shape %v, want %v of shape %v for %v in blocks of %v",
				part.State, stored[i].DType, stored[i].Shape, part.DTypes[0], part.Fold(want, false), s, parts[1].TileOf(matrix))
		}
	}
	return matrix, nil
}

// The types that parts accept, and their commonest Tile and Cells.
var (
	asE4M3  = []tensor.DType{tensor.F8E4M3}
	asBytes = []tensor.DType{tensor.U8}
	asF32   = []tensor.DType{tensor.F32, tensor.BF16, tensor.F16}
	asBF16  = []tensor.DType{tensor.BF16, tensor.F16, tensor.F32}
	asE8M0  = []tensor.DType{tensor.F8E8M0, tensor.U8}
	asU8    = []tensor.DType{tensor.U8, tensor.F8E8M0} // the same powers of two
	one     = [2]int{1, 1}
)

// groupedCodes describes codes of which so many cells hold a group of a row.
func groupedCodes(suffix string, dtypes []tensor.DType, group, cells int) Part {
	return Part{State: "codes", Suffix: suffix, DTypes: dtypes, Tile: [2]int{1, group}, Cells: [2]int{1, cells}}
}

func groupScales(dtypes []tensor.DType, group int) Part {
	return Part{State: "scales", Suffix: "_scale", DTypes: dtypes, Tile: [2]int{1, group}, Cells: one}
}

// A DecodeError says that stored codes and scales stand for no finite weights. Parts locates them.
type DecodeError struct {
	Parts []tensor.View
	Err   error
}

func (e *DecodeError) Error() string { return e.Err.Error() }
func (e *DecodeError) Unwrap() error { return e.Err }

package schemes

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/tensor"
)

// Int4 is compressed-tensors' format, which Kimi uses: eight codes a word, each an integer plus 8, and a
// float scale for each group of a row. Zero points are packed likewise, but down the rows.
type Int4 struct {
	// Group is a multiple of 8, or 0 for the whole row.
	Group      int
	Asymmetric bool
	// Seven divides a group's greatest magnitude by 7, as Kimi does, and not by 7.5.
	Seven bool
}

const wordCodes = 8

// The places of Int4's further parts.
const int4Shape, int4Zeros = 2, 3

func (Int4) String() string { return "INT4" }

// Parts implements Scheme.
func (n Int4) Parts() []Part {
	words, group := []tensor.DType{tensor.I32}, cmp.Or(n.Group, wordCodes)
	parts := []Part{
		groupedCodes("_packed", words, group, group/wordCodes), groupScales(asBF16, n.Group),
		{State: "sizes", Suffix: "_shape", DTypes: []tensor.DType{tensor.I64, tensor.I32}, Cells: [2]int{1, 2}, Fixed: tensor.Shape{2}},
	}
	if n.Asymmetric {
		parts = append(parts, Part{State: "zero points", Suffix: "_zero_point", DTypes: words, Tile: [2]int{wordCodes, n.Group}, Cells: one})
	}
	return parts
}

var int4Values = &vector.Nibbles{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}

// Decode implements Scheme.
func (n Int4) Decode(dst tensor.Block, parts []tensor.Block, at [2]int) error {
	// Where the groups do not divide a width, the last word is padded, and only this part shows it.
	if sizes := parts[int4Shape]; at[1]+dst.Shape[1] > int(wordAt(sizes, 0, 1)) || at[0]+dst.Shape[0] > int(wordAt(sizes, 0, 0)) {
		return fmt.Errorf("weight_shape is [%d %d], which is less than the codes hold; the groups must divide the width", wordAt(sizes, 0, 0), wordAt(sizes, 0, 1))
	}
	zeros := make([]float32, parts[1].Shape[1])
	return decodeRows(dst, parts, func(row int, dst []uint16, codes []byte, scales []float32) error {
		row += at[0] % wordCodes
		for g := 0; n.Asymmetric && g < len(zeros); g++ {
			zeros[g] = int4Values[wordAt(parts[int4Zeros], row/wordCodes, g)>>(row%wordCodes*4)&15]
		}
		return expandNibbles(int4Values, dst, codes, zeros, scales, cmp.Or(n.Group, len(dst)))
	})
}

// wordAt returns the low 32 bits of an integer.
func wordAt(b tensor.Block, row, col int) uint32 {
	return binary.LittleEndian.Uint32(b.Data[(row*b.Strides[0]+col*b.Strides[1])*b.DType.Size():])
}

// Encode implements Scheme.
func (n Int4) Encode(parts []tensor.Block, src tensor.Block) (*Error, error) {
	if n.Asymmetric {
		return nil, n.encodeAsymmetric(parts, src)
	}
	e := encoder{tile: [2]int{1, n.Group}, scale: func(largest float32) float32 { return positive(largest / 7.5) }, code: vector.CodeInt4}
	if e.BF16, e.decodesOtherwise = !n.Seven, n.Seven; n.Seven {
		e.scale, e.divisor = func(largest float32) float32 { return max(largest/7, 1e-10) }, func(stored, wanted []float32) { copy(stored, wanted) }
	}
	return e.encode(parts[0], parts[1], src)
}

func (n Int4) encodeAsymmetric(parts []tensor.Block, src tensor.Block) error {
	group, groups := cmp.Or(n.Group, src.Shape[1]), parts[1].Shape[1]
	values, scales, lows := make([]float32, src.Shape[1]), make([]float32, groups), make([]float32, groups)
	for row := range src.Shape[0] {
		if err := widen(values, rowOf(src, row), src.DType); err != nil {
			return err
		}
		for g := range scales {
			own := values[g*group:][:group]
			lows[g] = min(slices.Min(own), 0)
			width := max(slices.Max(own), 0) - lows[g]
			if scales[g] = positive(vector.BF16(width) / 15); !vector.Finite(width) {
				return errNotFinite(width)
			} else if width == 0 {
				lows[g] = -8 * scales[g] // gives the zero point 0
			}
		}
		if err := storeScales(rowOf(parts[1], row), parts[1].DType, scales); err != nil {
			return err
		}
		words := vector.As[uint32](rowOf(parts[int4Zeros], row/wordCodes))
		if row%wordCodes == 0 {
			clear(words)
		}
		for g, scale := range scales {
			scale = cmp.Or(scale, 1)
			zero := float32(math.RoundToEven(float64(min(max(vector.BF16(-8-vector.BF16(lows[g]/scale)), -8), 7))))
			words[g] |= uint32(zero+8) << (row % wordCodes * 4)
			for i := g * group; i < (g+1)*group; i++ {
				values[i] = vector.BF16(vector.BF16(values[i]/scale) + zero)
			}
		}
		vector.CodeInt4.Pack(rowOf(parts[0], row), values)
	}
	return nil
}

// FillGlobals implements WithGlobals.
func (Int4) FillGlobals(parts []tensor.Block, matrix tensor.Shape, _ func() (float32, error)) error {
	sizes := parts[int4Shape]
	clear(sizes.Data)
	for axis, size := range matrix {
		binary.LittleEndian.PutUint32(sizes.Data[axis*sizes.DType.Size():], uint32(size))
	}
	return nil
}

// Reach implements WithGlobals.
func (Int4) Reach([]tensor.Block) float32 { return 0 }

// Like implements Variant. Dividing by 7.5 gives about half of all groups a code of -8, and dividing by 7 none.
func (n Int4) Like(codes []byte) Scheme {
	n.Seven = !n.Asymmetric && !slices.ContainsFunc(codes, func(pair byte) bool { return pair&15 == 0 || pair>>4 == 0 })
	return n
}

// Formula implements Scheme.
func (n Int4) Formula() Formula {
	f := Formula{Nibbles: int4Values, Sizes: int4Shape, Grid: Grid{Least: 1, FractionBits: 23, Top: 7, Reach: 8}}
	if n.Asymmetric { // Rounding the range and the sum with the zero point to BF16 costs up to 0.2 of a step.
		f.Zeros, f.Grid = int4Zeros, Grid{Least: 1.4, FractionBits: 23, Top: 16, Reach: 16}
	}
	return f
}

package cpu

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

var _ region.Device = (*Device)(nil)

// FreeMemory implements region.Device.
func (d *Device) FreeMemory() int64 { return 0 }

// Unpack implements region.Device.
func (d *Device) Unpack(w kernels.Weights, parts []region.Placed) {
	all := tensor.BlockOf(weightRows(w, 0, w.Count*w.Out), w.DType, tensor.Shape{w.Count * w.Out, w.In})
	var bands []band
	for i, part := range parts {
		bands = appendBands(bands, i, part.Operand, part.Transposed())
	}
	d.eachBand(bands, func(n int, s *scratch) {
		b, part := bands[n], parts[bands[n].of]
		dst := all.Slice(tensor.Box{Start: []int{part.Row + b.first, part.Col}, Size: tensor.Shape{b.rows, part.Cols}})
		if b.in(part.Operand).read(dst, s) != nil {
			nan := kernels.FloatBlock([]float32{float32(math.NaN())}, tensor.Shape{1})
			nan.Shape, nan.Strides = dst.Shape, []int{0, 0}
			_ = kernels.Copy(dst, nan) // Every float type holds NaN.
		}
	})
}

// Match implements region.Device.
func (d *Device) Match(results kernels.Matrix, pairs []region.Pair) {
	pairs = slices.Clone(pairs)
	var bands []band
	for i := range pairs {
		p := &pairs[i]
		if p.Want.Scheme == nil && p.Got.Scheme == nil && p.Want.Transposed() && p.Got.Transposed() {
			p.Want, p.Got = flipped(p.Want), flipped(p.Got)
		}
		bands = appendBands(bands, i, p.Want, p.Want.Transposed() || p.Got.Transposed())
	}
	matched, rounding := make([]bool, len(bands)), make([]schemes.Error, len(bands))
	d.eachBand(bands, func(n int, s *scratch) {
		b, p := bands[n], pairs[bands[n].of]
		if p.Rounded {
			matched[n], rounding[n] = roundsTo(b.in(p.Want), b.in(p.Got), s)
		} else {
			matched[n] = equal(b.in(p.Want), b.in(p.Got), s)
		}
	})
	for n, b := range bands {
		result := row(results, pairs[b.of].Result)
		result[region.Gap] += float32(rounding[n].Gap)
		result[region.Norm] += float32(rounding[n].Norm)
		if !matched[n] {
			result[region.Doubt] = 1
		}
	}
}

func flipped(o region.Operand) region.Operand {
	part := o.Parts[0]
	slices.Reverse(part.Shape[:])
	slices.Reverse(part.Strides[:])
	o.Rows, o.Cols, o.Parts = o.Cols, o.Rows, []region.Part{part}
	return o
}

func equal(want, got operand, s *scratch) bool {
	dtype := want.DType()
	if dtype != got.DType() {
		dtype = tensor.F32
	}
	x, wantErr := want.rows(dtype, &s.want, s)
	y, gotErr := got.rows(dtype, &s.got, s)
	if wantErr != nil || gotErr != nil {
		return false
	}
	size := dtype.Size()
	for r := range want.Rows {
		if !bytes.Equal(x.Data[r*x.Strides[0]*size:][:want.Cols*size], y.Data[r*y.Strides[0]*size:][:want.Cols*size]) {
			return false
		}
	}
	return true
}

func roundsTo(want, got operand, s *scratch) (near bool, rounding schemes.Error) {
	x, wantErr := want.rows(tensor.F32, &s.want, s)
	y, gotErr := got.rows(tensor.F32, &s.got, s)
	if near = cmp.Or(wantErr, gotErr) == nil; near {
		tile, at := got.ScaleTile()
		rounding = got.Scheme.Formula().Judge(x, y, got.blocks, at, tile, func(int, int, float32) { near = false })
	}
	return near, rounding
}

// band is some rows of the operands of one task in a list.
type band struct{ of, first, rows, elements int }

// appendBands cuts an operand into bands that stay in cache, or if it is transposed, that use whole cache lines.
func appendBands(bands []band, of int, o region.Operand, transposed bool) []band {
	rows := max(1, 64<<10/max(1, o.Cols))
	if transposed {
		rows = max(rows, 128)
	}
	for first := 0; first < o.Rows && o.Cols > 0; first += rows {
		n := min(rows, o.Rows-first)
		bands = append(bands, band{of, first, n, n * o.Cols})
	}
	return bands
}

// scratch holds a goroutine's buffers.
type scratch struct{ want, got, cast []byte }

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func blockIn(buffer *[]byte, dtype tensor.DType, shape tensor.Shape) tensor.Block {
	size := shape.Elements() * dtype.Size()
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	return tensor.BlockOf(*buffer, dtype, shape)
}

func (d *Device) eachBand(bands []band, do func(n int, s *scratch)) {
	const elementsPerNano = 4
	elements := 0
	for _, b := range bands {
		elements += b.elements
	}
	d.parallel(len(bands), elements/elementsPerNano, func(n int) {
		s := scratches.Get().(*scratch)
		defer scratches.Put(s)
		do(n, s)
	})
}

// operand is some rows of a region.Operand. blocks holds those rows of each of its Parts.
type operand struct {
	region.Operand
	blocks []tensor.Block
}

func (b band) in(whole region.Operand) operand {
	o, tiles := operand{Operand: whole}, []schemes.Part{{Tile: [2]int{1, 1}}}
	if whole.Scheme != nil {
		tiles = whole.Scheme.Parts()
	}
	o.Rows, o.At[0] = b.rows, whole.At[0]+b.first
	for i, part := range whole.Parts {
		if height := tiles[i].Tile[0]; height > 0 {
			part.Offset += (o.At[0]/height - whole.At[0]/height) * part.Strides[0] * part.DType.Size()
			part.Shape[0] = arith.CeilDiv(o.At[0]%height+o.Rows, height)
		}
		data := (*part.Bytes.Memory.(*[]byte))[part.Offset:]
		o.blocks = append(o.blocks, tensor.Block{Data: data, DType: part.DType, Shape: part.Shape[:], Strides: part.Strides[:]})
	}
	return o
}

// read fills dst, whose type holds the values.
func (o operand) read(dst tensor.Block, s *scratch) error {
	if o.Cast != 0 && o.Cast != dst.DType {
		rounded := blockIn(&s.cast, o.Cast, dst.Shape)
		return cmp.Or(o.read(rounded, s), kernels.Copy(dst, rounded))
	}
	if o.Scheme != nil {
		return o.Scheme.Decode(dst, o.blocks, o.At)
	}
	return kernels.Copy(dst, o.blocks[0])
}

// rows returns the values with dense rows: where they lie if they are stored so, and else in the buffer.
func (o operand) rows(dtype tensor.DType, buffer *[]byte, s *scratch) (tensor.Block, error) {
	if stored := o.blocks[0]; o.Scheme == nil && o.Cast == 0 && stored.DType == dtype && stored.Strides[1] == 1 {
		return stored, nil
	}
	block := blockIn(buffer, dtype, tensor.Shape{o.Rows, o.Cols})
	return block, o.read(block, s)
}

package shard

import (
	"bytes"
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Encoding is a matrix to be stored in a scheme.
type Encoding struct {
	Scheme schemes.Scheme
	Matrix Value
	// Earlier, if set, holds the parts of an earlier version of the matrix. The new parts take their types,
	// their global scale if it still suits, and their bytes in each tile whose weights are unchanged.
	Earlier []Value

	parts   []schemes.Part
	globals func() (globals, error)
	mu      sync.Mutex
	rounded schemes.Error
}

// globals has a block for each Global part of an Encoding. earlier says that they are Earlier's.
type globals struct {
	blocks  []tensor.Block
	earlier bool
}

// Encode returns the parts of each matrix. If their scheme has a global scale, one serves them all, at the
// cost of another pass over them. A plan computes all other parts of a matrix from one reading of it.
func Encode(together ...*Encoding) (parts [][]Value) {
	largest := sync.OnceValues(func() (each []float32, err error) {
		each = make([]float32, len(together))
		for i := 0; i < len(together) && err == nil; i++ {
			each[i], err = largestIn(together[i].Matrix)
		}
		return each, err
	})
	for _, e := range together {
		e.parts = e.Scheme.Parts()
		e.globals = sync.OnceValues(func() (globals, error) { return e.findGlobals(together, largest) })
		own := make([]Value, len(e.parts))
		for i, part := range e.parts {
			own[i] = &encoded{e, i, part.Shape(e.Matrix.Shape())}
		}
		parts = append(parts, own)
	}
	return parts
}

// Rounded returns the error of the tiles that this process has written.
func (e *Encoding) Rounded() schemes.Error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.rounded
}

func (e *Encoding) dtype(part int) tensor.DType {
	if e.Earlier != nil {
		return e.Earlier[part].DType()
	}
	return e.parts[part].DTypes[0]
}

func largestIn(v Value) (largest float32, err error) {
	order := storedOrder(v)
	err = readThrough(v, v.DType(), tensor.Whole(v.Shape()), func(_ tensor.Box, b tensor.Block) error {
		own, err := schemes.Largest(tensor.BlockOf(b.Data, b.DType, tensor.Shape{b.Shape[order[0]], b.Shape[order[1]]}))
		largest = max(largest, own)
		return err
	})
	return largest, err
}

// globalBlocks returns a block for each Global part, read from stored unless that is nil.
func (e *Encoding) globalBlocks(stored []Value) (blocks []tensor.Block, err error) {
	blocks = make([]tensor.Block, len(e.parts))
	for i, part := range e.parts {
		if part.Global() && stored == nil {
			blocks[i] = tensor.NewBlock(e.dtype(i), part.Cells[:])
		} else if part.Global() && err == nil {
			blocks[i], err = Load(stored[i], e.dtype(i))
		}
	}
	return blocks, err
}

func (e *Encoding) findGlobals(together []*Encoding, largest func() ([]float32, error)) (g globals, err error) {
	g.earlier = e.Earlier != nil
	if !slices.ContainsFunc(e.parts, schemes.Part.Global) {
		g.blocks = make([]tensor.Block, len(e.parts))
		return g, nil
	}
	for i := 0; g.earlier && i < len(together); i++ {
		if g.earlier, err = together[i].earlierSuits(i, largest); err != nil {
			return g, err
		}
	}
	if g.earlier {
		g.blocks, err = e.globalBlocks(e.Earlier)
		return g, err
	}
	g.blocks, _ = e.globalBlocks(nil)
	return g, e.Scheme.(schemes.WithGlobals).FillGlobals(g.blocks, e.Matrix.Shape(), func() (float32, error) {
		each, err := largest()
		return slices.Max(each), err
	})
}

// earlierSuits reports whether Earlier's global scale clips the matrix by no more than rounding would, and
// is not far too coarse. The matrix has the given place among those that share the scale.
func (e *Encoding) earlierSuits(place int, largest func() ([]float32, error)) (bool, error) {
	blocks, err := e.globalBlocks(e.Earlier)
	if err != nil {
		return false, err
	}
	reach := e.Scheme.(schemes.WithGlobals).Reach(blocks)
	if reach == 0 {
		return e.Scheme.Parts()[1].Tile != [2]int{}, nil // unless it is the only scale, which is then 0
	}
	each, err := largest()
	return each[place] <= reach*(1+1./32) && slices.Max(each) >= reach/4, err
}

// compute returns all the parts of a box of whole tiles, and how far they lie from its weights.
func (e *Encoding) compute(box tensor.Box, memory *arena) (cells []part, rounded schemes.Error, err error) {
	g, err := e.globals()
	if err != nil {
		return nil, rounded, err
	}
	shape, cells := e.Matrix.Shape(), make([]part, len(e.parts))
	for i, p := range e.parts {
		if cells[i] = (part{box: p.Box(box, shape), block: g.blocks[i]}); !p.Global() {
			cells[i].block = memory.block(e.dtype(i), cells[i].box.Size, rowMajor(2))
		}
	}
	weights := memory.block(e.Matrix.DType(), box.Size, rowMajor(2))
	if err := e.Matrix.Read(box, weights); err != nil {
		return nil, rounded, err
	}
	const bandElements = 64 << 10 // so that a band is still in cache when it is measured
	rows := schemes.Tile(e.Scheme, shape)[0]
	rows *= max(1, bandElements/max(1, rows*box.Size[1]))
	for band := range tiles(box, tensor.Shape{rows, max(1, box.Size[1])}) {
		blocks := make([]tensor.Block, len(cells))
		for i, c := range cells {
			blocks[i] = c.block.Slice(e.parts[i].Box(band, shape).Within(c.box))
		}
		own, err := e.encodeBand(blocks, weights.Slice(band.Within(box)), band, g.earlier)
		if err != nil {
			return nil, rounded, err
		}
		rounded.Add(own)
	}
	return cells, rounded, nil
}

func (e *Encoding) encodeBand(blocks []tensor.Block, weights tensor.Block, band tensor.Box, fromEarlier bool) (rounded schemes.Error, err error) {
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	memory.reset()
	if measured, err := e.Scheme.Encode(blocks, weights); err != nil {
		return rounded, err
	} else if measured != nil && !fromEarlier {
		return *measured, nil
	}
	if fromEarlier {
		if err := e.restoreUnchanged(blocks, weights, band, memory); err != nil {
			return rounded, err
		}
	}
	decoded := memory.block(tensor.BF16, band.Size, rowMajor(2))
	if err := e.Scheme.Decode(decoded, blocks, [2]int(band.Start)); err != nil {
		return rounded, err
	}
	return schemes.Distance(weights, decoded)
}

// restoreUnchanged gives Earlier's cells to each tile whose weights they decode to. Encoding those weights
// again would round many of them a second time.
func (e *Encoding) restoreUnchanged(blocks []tensor.Block, weights tensor.Block, band tensor.Box, memory *arena) error {
	shape, earlier := e.Matrix.Shape(), slices.Clone(blocks)
	for i, p := range e.parts {
		if !p.Global() {
			earlier[i] = memory.block(blocks[i].DType, blocks[i].Shape, rowMajor(2))
			if err := e.Earlier[i].Read(p.Box(band, shape), earlier[i]); err != nil {
				return err
			}
		}
	}
	was := memory.block(weights.DType, band.Size, rowMajor(2))
	if err := e.Scheme.Decode(was, earlier, [2]int(band.Start)); err != nil {
		return err
	}
	tile := schemes.Tile(e.Scheme, shape)
	if tile[0]*tile[1] == 1 { // Under one scale any run would do, and a single code would be slow.
		tile[1] = 32
	}
	sizes := make([][2]int, len(e.parts))
	for i, p := range e.parts {
		sizes[i] = [2]int(p.Box(tensor.Whole(tile[:]), shape).Size)
	}
	for row := range arith.CeilDiv(band.Size[0], tile[0]) {
		for col := range arith.CeilDiv(band.Size[1], tile[1]) {
			unchanged := eachRun(weights, was, tile, row, col, bytes.Equal)
			for i := 0; unchanged && i < len(e.parts); i++ {
				if !e.parts[i].Global() {
					eachRun(blocks[i], earlier[i], sizes[i], row, col, func(to, from []byte) bool { return copy(to, from) > 0 })
				}
			}
		}
	}
	return nil
}

// eachRun calls do for the rows of one tile of two blocks alike, and reports whether it always returned true.
func eachRun(a, b tensor.Block, tile [2]int, row, col int, do func(a, b []byte) bool) bool {
	size := a.DType.Size()
	start, end := col*tile[1]*size, min((col+1)*tile[1], a.Shape[1])*size
	for r := row * tile[0]; r < min((row+1)*tile[0], a.Shape[0]); r++ {
		if !do(a.Data[r*a.Strides[0]*size:][start:end], b.Data[r*b.Strides[0]*size:][start:end]) {
			return false
		}
	}
	return true
}

// encoded is one part of an Encoding.
type encoded struct {
	*Encoding
	index int
	shape tensor.Shape
}

func (e *encoded) DType() tensor.DType { return e.dtype(e.index) }
func (e *encoded) Shape() tensor.Shape { return e.shape }
func (e *encoded) Operands() []Value   { return append([]Value{e.Matrix}, e.Earlier...) }

func (e *encoded) Read(box tensor.Box, dst tensor.Block) error {
	if e.parts[e.index].Global() {
		g, err := e.globals()
		if err != nil {
			return err
		}
		return kernels.Copy(dst, g.blocks[e.index].Slice(box))
	}
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	shape := e.Matrix.Shape()
	tile := schemes.Tile(e.Scheme, shape)
	all := blocksOver(box, [2]int(e.cellsOf(tensor.Whole(tile[:])).Size))
	for band := range tiles(all, bandShape(all.Size, rowMajor(2), max(all.Size[1], windowBytes/(tile[0]*tile[1])))) {
		memory.reset()
		cells, _, err := e.compute(elementsUnder(band, tile, shape), memory)
		if err != nil {
			return err
		}
		if err := copyParts(dst, box, cells[e.index:][:1]); err != nil {
			return err
		}
	}
	return nil
}

func (e *encoded) cellsOf(weights tensor.Box) tensor.Box {
	return e.parts[e.index].Box(weights, e.Matrix.Shape())
}

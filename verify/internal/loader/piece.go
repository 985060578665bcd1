package loader

import (
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// sampleBytes is how much of the start of a matrix is hashed.
const sampleBytes = 1024

// Piece is the same rows of one or more matrices of one shape: several whole experts, or a part of one.
type Piece struct {
	// First is the index of its first matrix in the stack.
	First, FirstRow, Rows int

	side     int
	batch    *batch
	matrices []rankview.Weight
	dtype    tensor.DType
	hashes   []uint64
	samples  [][]byte

	// load has the stored bytes that no earlier piece needed, or with onHost the finished matrices. It may be nil.
	load   *load
	onHost bool
	// parts is what to unpack, or nil if the load has the matrices as they are multiplied.
	parts []region.Placed
	// Once it has been used, the device makes these comparisons, and then these loads are freed.
	matches []*match
	frees   []*load
}

func (p *Piece) shape() kernels.Weights {
	return kernels.Weights{DType: p.dtype, Count: len(p.matrices), Out: p.Rows, In: p.matrices[0].Len(1)}
}

func (p *Piece) box(first, rows int) tensor.Box {
	return tensor.Whole(p.matrices[0].Shape()).With(0, p.FirstRow+first, rows)
}

// regions returns those of each matrix, or nil if the device cannot compute them all.
func (p *Piece) regions() [][]region.Region {
	all := make([][]region.Region, len(p.matrices))
	for i, w := range p.matrices {
		var ok bool
		if all[i], ok = rankview.Regions(w, p.box(0, p.Rows)); !ok || !supported(all[i]) {
			return nil
		}
	}
	return all
}

func supported(regions []region.Region) bool {
	return !slices.ContainsFunc(regions, func(r region.Region) bool { return !r.Supported() })
}

// computeOnHost has the readers gather and decode the piece.
func (p *Piece) computeOnHost() {
	p.onHost = true
	p.load = &load{Weights: p.shape(), ready: make(chan struct{}), read: func(matrix, first, rows int, dst []byte) error {
		box := p.box(first, rows)
		err := p.matrices[matrix].Read(box, tensor.BlockOf(dst, p.dtype, box.Size))
		if box.Start[0] == 0 {
			p.hashes[matrix] = xxh3.Hash(dst[:min(len(dst), sampleBytes)])
		}
		return err
	}}
	p.load.slow = slices.ContainsFunc(rankview.Views(p.matrices[0]), func(view tensor.View) bool { return store.IsSlow(view.File) })
}

// place says where the device finds the piece's regions, whose extents all have their loads.
func (p *Piece) place(regions [][]region.Region, extents extents) {
	for matrix, own := range regions {
		if p.FirstRow == 0 {
			p.samples = append(p.samples, extents.sample(own[0].Views[0]))
		}
		for _, r := range own {
			operand := operandOf(r, lists.Map(r.Views, func(_ int, view tensor.View) *extent { return extents.holding(view) }))
			p.parts = append(p.parts, region.Placed{Operand: operand, Row: matrix*p.Rows + r.Box.Start[0] - p.FirstRow, Col: r.Box.Start[1]})
		}
	}
	if p.load != nil && !slices.ContainsFunc(p.parts, func(part region.Placed) bool { return !p.inPlace(part) }) {
		p.parts = nil
	}
}

// inPlace reports whether a part lies in the piece's load just where unpacking would put it.
func (p *Piece) inPlace(part region.Placed) bool {
	stored, in := part.Parts[0], p.matrices[0].Len(1)
	return part.Form == region.Form{} && stored.DType == p.dtype && stored.Bytes == &p.load.Weights &&
		stored.Strides == [2]int{in, 1} && stored.Offset == (part.Row*in+part.Col)*p.dtype.Size()
}

func (p *Piece) hash() {
	for i, sample := range p.samples {
		p.hashes[i] = xxh3.Hash(sample)
	}
}

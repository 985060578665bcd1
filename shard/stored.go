package shard

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sort"

	"github.com/moeckpt/moeckpt/tensor"
)

// Chunk is the view that holds one box of a larger tensor.
type Chunk struct {
	Box  tensor.Box
	View tensor.View // of shape Box.Size
}

// Stored is a Value whose elements lie in files, in chunks that tile it.
type Stored struct {
	shape    tensor.Shape
	chunks   []Chunk // in the order of their starts
	replicas []Chunk // each with the box of one of chunks
	tallest  int     // the greatest size of a chunk on axis 0
}

// StoredView returns the value of one stored tensor.
func StoredView(view tensor.View) *Stored {
	s := &Stored{shape: view.Shape, chunks: []Chunk{{tensor.Whole(view.Shape), view}}}
	if len(view.Shape) > 0 {
		s.tallest = view.Shape[0]
	}
	return s
}

// NewStored returns the value that chunks make up, having proved that they leave no gap. Of chunks
// with the same box the first is read and the others are its replicas; any other overlap is an error.
func NewStored(shape tensor.Shape, chunks []Chunk) (*Stored, error) {
	for _, c := range chunks {
		if !c.Box.Inside(shape) || !c.View.Shape.Equal(c.Box.Size) {
			return nil, fmt.Errorf("%v: shape %v cannot be part %v of shape %v", c.View, c.View.Shape, c.Box, shape)
		}
	}
	sorted := slices.Clone(chunks)
	if shape.Elements() > 0 {
		sorted = slices.DeleteFunc(sorted, func(c Chunk) bool { return c.Box.Size.Elements() == 0 })
	}
	if len(sorted) == 0 {
		return nil, errors.New("no part of it is stored")
	}
	slices.SortStableFunc(sorted, func(a, b Chunk) int { return compareBoxes(a.Box, b.Box) })

	s := &Stored{shape: shape, chunks: sorted[:0]}
	boxes := make([]tensor.Box, 0, len(sorted))
	for _, c := range sorted {
		switch {
		case len(boxes) > 0 && c.Box.Equal(boxes[len(boxes)-1]):
			s.replicas = append(s.replicas, c)
			continue
		case len(boxes) > 0 && c.View.DType != s.DType():
			return nil, fmt.Errorf("%v is %v, but %v is %v", c.View, c.View.DType, s.chunks[0].View, s.DType())
		case len(shape) > 0:
			s.tallest = max(s.tallest, c.Box.Size[0])
		}
		s.chunks, boxes = append(s.chunks, c), append(boxes, c.Box)
	}
	if at, found := findUncovered(shape, boxes); found {
		return nil, fmt.Errorf("the stored parts leave a gap in shape %v, at %v; a rank or a shard is missing beside %v", shape, at, s.chunks[0].View)
	}
	if total := totalElements(boxes); total != shape.Elements() {
		return nil, fmt.Errorf("the stored parts overlap: %v and others hold %d elements of shape %v", s.chunks[0].View, total, shape)
	}
	return s, nil
}

func compareBoxes(a, b tensor.Box) int {
	return cmp.Or(slices.Compare(a.Start, b.Start), slices.Compare(a.Size, b.Size))
}

// DType implements Value.
func (s *Stored) DType() tensor.DType { return s.chunks[0].View.DType }

// Shape implements Value.
func (s *Stored) Shape() tensor.Shape { return s.shape }

func (s *Stored) order() []int { return outerFirst(s.chunks[0].View.Shape, s.chunks[0].View.Strides) }

// Chunks returns the chunks that Read uses. The caller must not change them.
func (s *Stored) Chunks() []Chunk { return s.chunks }

// Read implements Value.
func (s *Stored) Read(box tensor.Box, dst tensor.Block) error {
	if !box.Inside(s.shape) {
		return fmt.Errorf("%v: box %v lies outside shape %v", s.chunks[0].View, box, s.shape)
	}
	for chunk := range s.within(box) {
		if err := readView(chunk.View, dst.Slice(chunk.Box.Within(box))); err != nil {
			return err
		}
	}
	return nil
}

// within yields the parts of the chunks that lie in box.
func (s *Stored) within(box tensor.Box) iter.Seq[Chunk] {
	return func(yield func(Chunk) bool) {
		chunks := s.chunks
		if len(s.shape) > 0 {
			startsAt := func(row int) int {
				return sort.Search(len(s.chunks), func(i int) bool { return s.chunks[i].Box.Start[0] >= row })
			}
			chunks = chunks[startsAt(box.Start[0]-s.tallest):startsAt(box.End(0))]
		}
		for i := range chunks {
			chunk := &chunks[i]
			if part, ok := chunk.Box.Intersect(box); ok && !yield(Chunk{part, chunk.View.Slice(part.Within(chunk.Box))}) {
				return
			}
		}
	}
}

func (s *Stored) fileName(ifSeveral string) string {
	if len(s.chunks) > 1 {
		return ifSeveral
	}
	return s.chunks[0].View.File.Name()
}

package loader

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Comparison is a box of two values that should be equal. A device can only confirm that they are. Unless it
// has, the host compares them afterwards, so it is always the host that describes a difference.
type Comparison struct {
	Want, Got shard.Value
	Box       tensor.Box
	// Rounded allows Got its rounding, as shard.CompareRounded does. Rounding then measures that.
	Rounded  bool
	Rounding schemes.Error
	// One of these is set if the device has made the comparison. A doubt is nearly always a difference.
	Cleared, Doubted bool

	// scheduled says that matches cover all of Box.
	scheduled bool
}

// match is the portions that the device compares in one call.
type match struct {
	portions []portion
	// own lists the bytes that they need and no piece does, such as a replica's.
	own      []*extent
	ownBytes int64

	// finish turns portions into pairs, and own into load, which may be nil.
	pairs []region.Pair
	load  *load
}

// addComparisons makes each portion of a comparison as soon as the last of its bytes has come for a piece.
func (s *schedule) addComparisons(comparisons []*Comparison) {
	for row, c := range comparisons {
		for _, p := range s.portionsOf(c) {
			got := p.regions[1]
			p.result, p.rounded, c.scheduled = row, c.Rounded && got.Scheme != nil && got.Cast == 0, true
			s.addPortion(p)
		}
	}
}

// addPortion puts a portion in its piece's last match, or in a new one if the last would then have too much to load.
func (s *schedule) addPortion(p portion) {
	own := slices.DeleteFunc(slices.Concat(p.extents[:]...), func(e *extent) bool { return e.load != nil })
	matches := &s.pieces[p.piece].matches
	if n := len(*matches); n == 0 || (*matches)[n-1].ownBytes+loadSize(own) > s.pieceBytes {
		*matches = append(*matches, new(match))
	}
	m := (*matches)[len(*matches)-1]
	m.portions, m.own, m.ownBytes = append(m.portions, p), append(m.own, own...), m.ownBytes+loadSize(own)
}

// finish works out where the device will hold each portion, and returns the match's load.
func (m *match) finish() *load {
	m.load = loadOf(m.own)
	m.pairs = lists.Map(m.portions, func(_ int, p portion) region.Pair {
		return region.Pair{Want: operandOf(p.regions[0], p.extents[0]), Got: operandOf(p.regions[1], p.extents[1]), Rounded: p.rounded, Result: p.result}
	})
	m.portions = nil
	return m.load
}

// match has the device compare a match of a batch. It returns false if the loader has stopped.
func (l *Loader) match(m *match, b *batch) bool {
	if !l.await(m.load) {
		return false
	}
	if l.results.Absent() {
		l.results = l.device.NewMatrix(len(b.comparisons), region.ResultCols)
	}
	l.regions.Match(l.results, m.pairs)
	l.free(m.load)
	return true
}

// settle takes the results of a batch's comparisons from the device.
func (l *Loader) settle(comparisons []*Comparison) {
	if l.results.Absent() {
		return
	}
	values, err := l.device.Download(l.results)
	l.device.Free(l.results)
	l.results = kernels.Matrix{}
	if err != nil {
		l.fail(err)
		return
	}
	for row, c := range comparisons {
		result := values[row*region.ResultCols:]
		c.Doubted = result[region.Doubt] != 0
		if c.Cleared = c.scheduled && !c.Doubted; c.Cleared {
			c.Rounding = schemes.Error{Gap: float64(result[region.Gap]), Norm: float64(result[region.Norm])}
		}
	}
}

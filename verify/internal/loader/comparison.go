package loader

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Comparison is a box of two values that should be equal. A device can only clear it: the host makes those
// that it leaves or doubts, and so describes every difference.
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

// match is pairs that are compared at one time.
type match struct {
	pairs []region.Pair
	// load has the bytes that no piece needs, such as a replica's. It may be nil.
	load *load
	// results counts the comparisons of the batch.
	results int

	// These are gathered for finish. own has the extents of load.
	portions []portion
	own      []*extent
	ownBytes int64
}

// addComparisons makes each portion of a comparison as soon as the last of its bytes has come for a piece.
func (s *schedule) addComparisons(comparisons []*Comparison) {
	for row, c := range comparisons {
		for _, p := range s.portionsOf(c) {
			m, got := s.matchAfter(p), p.regions[1]
			m.pairs = append(m.pairs, region.Pair{Rounded: c.Rounded && got.Scheme != nil && got.Cast == 0, Result: row})
			m.results, c.scheduled = len(comparisons), true
			s.pieces[len(s.pieces)-1].settles = comparisons
		}
	}
}

// matchAfter adds a portion to its piece's last match, or to a new one if that would have too much to load.
func (s *schedule) matchAfter(p portion) *match {
	own := slices.DeleteFunc(slices.Concat(p.extents[:]...), func(e *extent) bool { return e.load != nil })
	matches := &s.pieces[p.piece].matches
	if n := len(*matches); n == 0 || (*matches)[n-1].ownBytes+loadSize(own) > s.pieceBytes {
		*matches = append(*matches, new(match))
	}
	m := (*matches)[len(*matches)-1]
	m.portions, m.own, m.ownBytes = append(m.portions, p), append(m.own, own...), m.ownBytes+loadSize(own)
	return m
}

// finish gives the pairs their operands, and returns the match's load.
func (m *match) finish() *load {
	m.load = loadOf(m.own)
	for i, p := range m.portions {
		m.pairs[i].Want, m.pairs[i].Got = operandOf(p.regions[0], p.extents[0]), operandOf(p.regions[1], p.extents[1])
	}
	m.portions = nil
	return m.load
}

// match reports whether the loader is still running.
func (l *Loader) match(m *match) bool {
	if !l.await(m.load) {
		return false
	}
	if l.results.Absent() {
		l.results = l.device.NewMatrix(m.results, region.ResultCols)
	}
	l.regions.Match(l.results, m.pairs)
	l.free(m.load)
	return true
}

// settle takes the results of a batch's comparisons from the device.
func (l *Loader) settle(comparisons []*Comparison) {
	if comparisons == nil || l.results.Absent() {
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

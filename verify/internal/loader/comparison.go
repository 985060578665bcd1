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

	scheduled bool
}

// portion is a region of each side, with one box. extents has one for each of their views.
type portion struct {
	regions [2]region.Region
	extents [2][]*extent
	// piece is the one after which it is compared.
	piece int
}

// match is pairs that are compared at one time.
type match struct {
	pairs []region.Pair
	// load has the bytes that no piece needs, such as a replica's. It may be nil.
	load *load
	// results counts the comparisons of the batch.
	results int

	portions []portion
	own      []*extent
	ownBytes int64
}

// addComparisons makes each portion of a comparison as soon as the last of its bytes has come for a piece.
func (s *schedule) addComparisons(comparisons []*Comparison) {
	for row, c := range comparisons {
		for _, p := range s.portionsOf(c) {
			m := s.matchAfter(p)
			m.pairs = append(m.pairs, region.Pair{Rounded: c.Rounded && p.regions[1].Scheme != nil && p.regions[1].Cast == 0, Result: row})
			m.results, c.scheduled = len(comparisons), true
			s.pieces[len(s.pieces)-1].settles = comparisons
		}
	}
}

// portionsOf keeps the loads that a comparison needs. It returns nil if the device cannot make all of it, or
// if it shares no bytes with the pieces, so that the host too would read them only once.
func (s *schedule) portionsOf(c *Comparison) (portions []portion) {
	values := [2]shard.Value{c.Want, c.Got}
	if c.Rounded {
		values[0] = shard.Rounded(c.Want, c.Got)
	}
	if len(c.Box.Size) != 2 || !slices.ContainsFunc(slices.Concat(shard.Views(c.Want), shard.Views(c.Got)), s.extents.touches) {
		return nil
	}
	piece, lastBefore, spareBefore := 0, map[*load]int{}, s.spareViews
	ok := s.cut(values, c.Box, func(p portion) bool {
		if s.spareViews -= len(p.extents[0]) + len(p.extents[1]); s.spareViews < 0 || c.Rounded && splitsGroup(p.regions[1], c.Got.Shape()) {
			return false
		}
		loads := p.loads()
		if len(loads) > 0 {
			piece = slices.MaxFunc(loads, func(a, b *load) int { return a.first - b.first }).first
		}
		p.piece = piece
		portions = append(portions, p)
		return !slices.ContainsFunc(loads, func(l *load) bool {
			if _, seen := lastBefore[l]; !seen {
				lastBefore[l] = l.last
			}
			return !s.keep(l, piece)
		})
	})
	if ok {
		return portions
	}
	for l, last := range lastBefore {
		s.hold(-l.size(), last+1, l.last)
		l.last = last
	}
	s.spareViews = spareBefore
	return nil
}

// splitsGroup reports whether a region has only some of the weights of a row that share a scale. It takes all
// of them to tell how much rounding the scale may excuse.
func splitsGroup(r region.Region, matrix tensor.Shape) bool {
	if r.Scheme == nil {
		return false
	}
	tile := r.Scheme.Parts()[1].TileOf(matrix)
	return tile[0] == 1 && (r.Box.Start[1]%tile[1] != 0 || r.Box.Size[1]%tile[1] != 0)
}

// cut offers the portions of a box to take, and reports whether there was one for all of it and each was taken.
// Each view lies within one of the pieces' extents, or else is small and apart from them.
func (s *schedule) cut(values [2]shard.Value, box tensor.Box, take func(portion) bool) bool {
	var p portion
	for side, value := range values {
		regions, ok := shard.Regions(value, box, nil)
		if !ok || len(regions) == 0 || !supported(regions) {
			return false
		}
		if p.regions[side] = regions[0]; len(regions) > 1 {
			return !slices.ContainsFunc(regions, func(r region.Region) bool { return !s.cut(values, r.Box, take) })
		}
	}
	for side, r := range p.regions {
		if slices.ContainsFunc(r.Views, func(view tensor.View) bool { return !s.extents.touches(view) && scattered(view) }) {
			return false
		}
		var halves []tensor.Box
		if p.extents[side], halves = s.locate(r, [2]int{1, max(groupOf(p.regions[0]), groupOf(p.regions[1]))}); halves != nil {
			return s.cut(values, halves[0], take) && s.cut(values, halves[1], take)
		}
	}
	return take(p)
}

// scattered reports whether a view's extent holds mostly other elements, as that of a few rows of a transposed
// matrix does. To load each such view by itself would read the matrix many times over.
func scattered(view tensor.View) bool {
	const shortRead = 64 << 10
	return extentOf(view).size() > 2*view.Size()+shortRead
}

// groupOf returns the number of columns that are decoded together.
func groupOf(r region.Region) int {
	if r.Scheme == nil {
		return 1
	}
	return r.Scheme.Parts()[0].Tile[1]
}

// locate returns the extents of a region's views or, if one will not do, the halves of its box, in whole tiles.
func (s *schedule) locate(r region.Region, tile [2]int) (found []*extent, halves []tensor.Box) {
	const viewsInPortion = 8
	for _, view := range r.Views {
		e, own := s.extents.first(view), extentOf(view)
		if e != nil && e.load != nil && e.holds(view) {
			found = append(found, e)
			continue
		}
		axis := 0
		if view.Shape[1] > 1 && view.Strides[1] > view.Strides[0] {
			axis = 1
		}
		unfit := s.extents.touches(view) || own.size() > s.pieceBytes/viewsInPortion
		start, size := r.Box.Start[axis], r.Box.Size[axis]
		if half := size / 2 / tile[axis] * tile[axis]; unfit && half > 0 && view.Shape[axis] > 1 {
			return nil, []tensor.Box{r.Box.With(axis, start, half), r.Box.With(axis, start+half, size-half)}
		}
		found = append(found, own)
	}
	return found, nil
}

// loads returns those of the pieces that hold the portion's bytes.
func (p portion) loads() (loads []*load) {
	for _, e := range slices.Concat(p.extents[:]...) {
		if e.load != nil {
			loads = append(loads, e.load)
		}
	}
	return loads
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
	if l.results = (kernels.Matrix{}); err != nil {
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

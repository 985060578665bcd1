package loader

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/tensor"
)

// schedule says when the bytes of a batch come and go. It admits only what fits, so no load ever waits
// for room that would not be given back.
type schedule struct {
	pieces  []*Piece
	extents extents
	// held counts, for each piece, the bytes of the loads that stay on the device during its use. They may take
	// limit, which leaves pieceBytes for one more: a piece from the host, or the rest of a comparison.
	held              []int64
	limit, pieceBytes int64
}

// schedule returns the loads of a batch, in the order of their use.
func (l *Loader) schedule(pieces []*Piece, comparisons []*Comparison) (loads []*load) {
	s := &schedule{pieces: pieces, held: make([]int64, len(pieces)), limit: l.capacity - l.pieceBytes, pieceBytes: l.pieceBytes}
	regions := make([][][]region.Region, len(pieces))
	var needed []*extent
	// A small budget cuts a large layer into so many pieces that their regions would take much of it.
	const bytesPerPiece, fewPieces = 4 << 10, 2048
	onDevice := l.regions != nil && len(pieces) <= max(fewPieces, int(l.capacity/bytesPerPiece))
	for i := 0; onDevice && i < len(pieces); i++ {
		regions[i] = pieces[i].regions()
		for _, view := range viewsOf(regions[i]...) {
			needed = append(needed, extentOf(view))
			needed[len(needed)-1].last = i
		}
	}
	s.extents = merged(needed)
	for i, p := range pieces {
		if regions[i] != nil && s.admit(i, viewsOf(regions[i]...)) {
			p.place(regions[i], s.extents)
		} else {
			p.computeOnHost()
		}
	}
	s.addComparisons(comparisons)

	for i, p := range pieces {
		own := []*load{p.load}
		for _, m := range p.matches {
			own = append(own, m.finish())
		}
		for _, next := range slices.DeleteFunc(own, func(l *load) bool { return l == nil }) {
			if next.cost = next.size(); next == p.load && !p.onHost {
				pieces[next.last].frees = append(pieces[next.last].frees, next)
			} else { // A single row that exceeds the budget must still be loaded.
				next.cost = min(next.cost, l.capacity-s.held[i])
			}
			loads = append(loads, next)
		}
	}
	return loads
}

func viewsOf(regions ...[]region.Region) (views []tensor.View) {
	for _, r := range slices.Concat(regions...) {
		views = append(views, r.Views...)
	}
	return views
}

// admit gives a piece a load of those extents of its views that have none, if that fits.
func (s *schedule) admit(piece int, views []tensor.View) bool {
	var fresh []*extent
	seen, last := map[*extent]bool{}, piece
	for _, view := range views {
		e := s.extents.holding(view)
		if e == nil {
			return false
		}
		if e.load == nil && !seen[e] {
			fresh, seen[e], last = append(fresh, e), true, max(last, e.last)
		}
	}
	if !s.hold(loadSize(fresh), piece, last) {
		return false
	}
	if l := loadOf(fresh); l != nil {
		l.first, l.last, s.pieces[piece].load = piece, last, l
	}
	return true
}

// hold takes room from one piece to another, if there is any.
func (s *schedule) hold(bytes int64, first, last int) bool {
	during := s.held[first : last+1]
	if len(during) > 0 && slices.Max(during)+bytes > s.limit {
		return false
	}
	for i := range during {
		during[i] += bytes
	}
	return true
}

// keep has a load stay until a piece has been used, if there is room.
func (s *schedule) keep(l *load, until int) bool {
	if until > l.last && s.hold(l.size(), l.last+1, until) {
		l.last = until
	}
	return until <= l.last
}

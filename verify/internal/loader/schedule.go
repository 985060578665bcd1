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
	// spareViews is how many more stored views the regions and portions may have.
	spareViews int
}

// A small budget cuts a large layer so finely that the schedule itself would exceed it. So a batch's regions
// and portions may take as much memory as a piece, at about bytesPerView, and the host does the rest.
const bytesPerView, leastViews = 1 << 10, 2048

// schedule returns the loads of a batch, in the order of their use.
func (l *Loader) schedule(pieces []*Piece, comparisons []*Comparison) []*load {
	s := &schedule{pieces: pieces, held: make([]int64, len(pieces)), limit: l.capacity - l.pieceBytes, pieceBytes: l.pieceBytes}
	if l.regions != nil {
		s.spareViews = max(leastViews, int(l.pieceBytes/bytesPerView))
	}
	for i, regions := range s.findRegions() {
		if regions != nil && s.admit(i, viewsOf(regions...)) {
			pieces[i].place(regions, s.extents)
		} else {
			pieces[i].computeOnHost()
		}
	}
	s.addComparisons(comparisons)
	return s.loads(l.capacity)
}

// findRegions returns each piece's regions, or nil for one that the host must compute, and sets their extents.
func (s *schedule) findRegions() [][][]region.Region {
	regions := make([][][]region.Region, len(s.pieces))
	var needed []*extent
	for i := 0; i < len(s.pieces) && s.spareViews > 0; i++ {
		regions[i] = s.pieces[i].regions()
		for _, view := range viewsOf(regions[i]...) {
			e := extentOf(view)
			e.last, needed = i, append(needed, e)
			s.spareViews--
		}
	}
	if s.spareViews <= 0 {
		clear(regions)
	} else {
		s.extents = merged(needed)
	}
	return regions
}

// loads lists the batch's loads in the order of their use. It sets the room that each takes, and when it is freed.
func (s *schedule) loads(capacity int64) (loads []*load) {
	for i, p := range s.pieces {
		own := []*load{p.load}
		for _, m := range p.matches {
			own = append(own, m.finish())
		}
		for _, next := range slices.DeleteFunc(own, func(l *load) bool { return l == nil }) {
			if next.cost = next.size(); next == p.load && !p.onHost {
				s.pieces[next.last].frees = append(s.pieces[next.last].frees, next)
			} else { // A single row that exceeds the budget must still be loaded.
				next.cost = min(next.cost, capacity-s.held[i])
			}
			next.side, loads = p.side, append(loads, next)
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

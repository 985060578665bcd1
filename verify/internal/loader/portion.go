package loader

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// portion is a region of each side, with one box. extents has one for each of their views.
type portion struct {
	regions [2]region.Region
	extents [2][]*extent
	// piece is the one after which it is compared.
	piece int
	// result and rounded are those of its region.Pair.
	result  int
	rounded bool
}

// portionsOf cuts a comparison up, and keeps the loads that it needs. It returns nil to leave it to the host: if the
// device cannot make all of it, or if the forward pass reads none of its bytes, so that no read would be saved.
func (s *schedule) portionsOf(c *Comparison) (portions []portion) {
	if len(c.Box.Size) != 2 || !slices.ContainsFunc(slices.Concat(shard.Views(c.Want), shard.Views(c.Got)), s.extents.touches) {
		return nil
	}
	values, spare := [2]shard.Value{c.Want, c.Got}, s.spareViews
	if c.Rounded {
		values[0] = shard.Rounded(c.Want, c.Got)
	}
	whole := s.cut(values, c.Box, func(p portion) bool {
		if c.Rounded && splitsGroup(p.regions[1], c.Got.Shape()) {
			return false
		}
		portions, spare = append(portions, p), spare-len(p.extents[0])-len(p.extents[1])
		return spare >= 0
	})
	if !whole || !s.keepLoads(portions) {
		return nil
	}
	s.spareViews = spare
	return portions
}

// keepLoads gives each portion the piece that brings the last of its bytes, and has its other loads stay until
// then. If there is no room for that, it keeps none.
func (s *schedule) keepLoads(portions []portion) bool {
	piece, lastBefore := 0, map[*load]int{}
	for i := range portions {
		loads := portions[i].loads()
		if len(loads) > 0 {
			piece = slices.MaxFunc(loads, func(a, b *load) int { return a.first - b.first }).first
		}
		portions[i].piece = piece
		for _, l := range loads {
			if _, seen := lastBefore[l]; !seen {
				lastBefore[l] = l.last
			}
			if !s.keep(l, piece) {
				s.giveBack(lastBefore)
				return false
			}
		}
	}
	return true
}

// giveBack undoes keep, given the last piece that each load had before.
func (s *schedule) giveBack(lastBefore map[*load]int) {
	for l, last := range lastBefore {
		s.hold(-l.size(), last+1, l.last)
		l.last = last
	}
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

package rules

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
)

// Bounds on what a grid or a header can make us enumerate.
const (
	maxRanks   = 1 << 12
	maxExperts = 1 << 14
	maxShards  = 1 << 22 // a 1T model on 512 ranks has about a million
)

// axis is an axis of the grid of ranks.
type axis int

const (
	tp axis = iota
	tp2
	ep
)

var axisNames = []string{tp: "tp", tp2: "tp2", ep: "ep"}

func (a axis) String() string { return axisNames[a] }

func namesOf(axes []axis) []string {
	names := make([]string, len(axes))
	for i, a := range axes {
		names[i] = a.String()
	}
	return names
}

func timesOf(axes []axis) string { return strings.Join(namesOf(axes), " x ") }

// rank is a place in the grid, and grid the size of each axis.
type (
	rank [ep + 1]int
	grid [ep + 1]int
)

func gridOf(g layouts.Grid) grid { return grid{tp: g.TP, tp2: g.TP2, ep: g.EP} }

func (g grid) public() layouts.Grid { return layouts.Grid{TP: g[tp], TP2: g[tp2], EP: g[ep]} }

func (g grid) check(axes []axis) error {
	for _, a := range axes {
		if g[a] < 1 || g[a] > maxRanks {
			return fmt.Errorf("--%v %d; valid: 1 to %d", a, g[a], maxRanks)
		}
	}
	if ranks := g.count(axes); ranks > maxRanks {
		return fmt.Errorf("%s is %d ranks; the limit is %d", timesOf(axes), ranks, maxRanks)
	}
	return nil
}

// count returns the number of ranks along axes.
func (g grid) count(axes []axis) int {
	count := 1
	for _, a := range axes {
		count *= g[a]
	}
	return count
}

// index numbers the ranks along axes, of which the first is the outermost.
func (g grid) index(r rank, axes []axis) int {
	index := 0
	for _, a := range axes {
		index = index*g[a] + r[a]
	}
	return index
}

// along returns the ranks that differ from r only on axes, in the order of their index.
func (g grid) along(r rank, axes []axis) []rank {
	ranks := make([]rank, g.count(axes))
	for i := range ranks {
		rest := i
		for _, a := range slices.Backward(axes) {
			r[a], rest = rest%g[a], rest/g[a]
		}
		ranks[i] = r
	}
	return ranks
}

// stacked returns those of axes along which ranks share a file, in the order of the grid.
func (l *Layout) stacked(axes []axis) []axis {
	return slices.DeleteFunc(slices.Clone(l.axes), func(a axis) bool {
		return slices.Contains(l.file.axes, a) || !slices.Contains(axes, a)
	})
}

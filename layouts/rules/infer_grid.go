package rules

import (
	"fmt"
	"maps"
	"slices"
)

// rankCount is the number of ranks along some axes, as shown by file names or by a stacked tensor.
type rankCount struct {
	axes  []axis
	count int
	what  string
}

// inferGrid works the grid out from the files' names and the stacked tensors' first axes. Sizes from
// --set, else from the note, decide what is still ambiguous, and reveal a missing last rank.
func (r *reader) inferGrid(stated grid) error {
	source := "--set"
	if stated == (grid{}) {
		stated, source = gridOf(r.note.Grid), "moeckpt.json"
	}
	for _, a := range r.axes {
		r.grid[a] = stated[a]
	}
	counts := r.rankCounts()
	for range r.axes {
		for _, c := range counts {
			r.grid.solve(c)
		}
	}
	for _, a := range r.axes {
		if i := slices.IndexFunc(counts, func(c rankCount) bool { return slices.Contains(c.axes, a) }); r.grid[a] == 0 && i >= 0 {
			return fmt.Errorf("%s: %d ranks could be more than one grid of %s; give --set %v=N", counts[i].what, counts[i].count, timesOf(counts[i].axes), a)
		} else if r.grid[a] == 0 {
			r.grid[a] = 1
		}
	}
	if err := r.grid.check(r.axes); err != nil {
		return fmt.Errorf("%s: %w", r.dir.Path("."), err)
	}
	for _, c := range counts {
		switch want := r.grid.count(c.axes); {
		case want == c.count:
		case stated == grid{}:
			return fmt.Errorf("%s: %d ranks along %s, but the rest of the checkpoint has %d", c.what, c.count, timesOf(c.axes), want)
		default:
			return fmt.Errorf("%s: %d ranks along %s, but %s says %d; if none is missing, give --set %v=N", c.what, c.count, timesOf(c.axes), source, want, c.axes[0])
		}
	}
	return r.checkFiles()
}

// solve fills in the sizes that a count decides. Unknown sizes are 0.
func (g *grid) solve(c rankCount) {
	var unknown []axis
	rest := c.count
	for _, a := range c.axes {
		if g[a] == 0 {
			unknown = append(unknown, a)
		} else {
			rest /= g[a]
		}
	}
	if len(unknown) == 1 || rest <= 1 {
		for _, a := range unknown {
			g[a] = max(rest, 1)
		}
	}
}

func (r *reader) rankCounts() []rankCount {
	var counts []rankCount
	for i, axes := range r.file.numbers {
		c := rankCount{axes: axes, what: r.dir.Path(r.file.text)}
		for _, numbers := range r.numbers {
			c.count = max(c.count, numbers[i]+1)
		}
		counts = append(counts, c)
	}
	first := r.files[slices.Min(slices.Collect(maps.Keys(r.files)))]
	for _, name := range slices.Sorted(maps.Keys(first)) {
		m := r.members[name]
		axes := m.varies()
		if m.isOffset {
			axes = m.splits[m.part].over
		}
		if axes, view := r.stacked(axes), first[name]; len(axes) > 0 && len(view.Shape) > 0 {
			counts = append(counts, rankCount{axes, view.Shape[0], view.String()})
		}
	}
	return counts
}

// checkFiles requires the files that were found to be those of the grid.
func (r *reader) checkFiles() error {
	extra := maps.Clone(r.numbers)
	for _, at := range r.grid.along(rank{}, r.file.axes) {
		path := r.file.name(r.grid, at)
		if r.files[path] == nil {
			return fmt.Errorf("%s is missing from a grid of %v", r.dir.Path(path), r.grid.public())
		}
		delete(extra, path)
	}
	if len(extra) > 0 {
		path := slices.Min(slices.Collect(maps.Keys(extra)))
		return fmt.Errorf("%s is named like a rank's file, but is not one of a grid of %v", r.dir.Path(path), r.grid.public())
	}
	return nil
}

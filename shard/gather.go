package shard

import (
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// GatheredJobs is Jobs for storage where a call costs as much as megabytes do. A job reads all its tiles
// at once, the bands of a transposed matrix are whole rows of the source, and flows whose rows
// interleave stay together even if the rows are long.
func (p *Plan) GatheredJobs(wanted func(file int) bool, bandBytes int) []Job {
	return p.jobs(wanted, cutting{bandBytes: bandBytes, jobBytes: store.RequestBytes, shortRunBytes: store.RequestBytes / 8, gathered: true})
}

// An Extent is a range of the bytes of one of a plan's tensors.
type Extent struct {
	File, Tensor int
	Start, End   int64
}

// Extents returns ranges that hold all that a job writes.
func (p *Plan) Extents(job Job) (extents []Extent) {
	for number, end := job.first, job.first+job.count; number < end; {
		box, count := job.group.boxOfTiles(number, end)
		number += count
		for _, f := range job.group.flows {
			for i := range f.targets {
				t := &f.targets[i]
				if common, ok := t.box.Intersect(f.under(box)); ok {
					view := p.viewOf(t, t.part(common))
					extents = append(extents, Extent{int(t.file), int(t.tensor), view.Offset, spanEnd(view)})
				}
			}
		}
	}
	return extents
}

// boxOfTiles returns the box that the most tiles from first on, and before end, fill exactly.
func (g *group) boxOfTiles(first, end int) (box tensor.Box, count int) {
	whole := tensor.Whole(g.shape)
	box = tileAt(whole, g.tile, first)
	for count = 1; first+count < end; count++ {
		next := tileAt(whole, g.tile, first+count)
		both := hull(box, next)
		if both.Size.Elements() != box.Size.Elements()+next.Size.Elements() {
			break
		}
		box = both
	}
	return box, count
}

package shard

import (
	"cmp"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

const (
	// jobBytes is about how much of a value one job moves. A job is the unit of scheduling and of resuming.
	jobBytes = 16 << 20
	// shortRunBytes is the length below which a row is not worth a call of its own.
	shortRunBytes = 16 << 10
	// minBandRunBytes is the shortest read to which a band of a transposed matrix is narrowed.
	minBandRunBytes = 2 << 10
	// minTransposedRows is the least height of a transposing window: it then uses all of each pair of
	// cache lines that it reads.
	minTransposedRows = 64
	// maxFanOut bounds fanOut.
	maxFanOut = 4
)

// Job is a share of a plan that can be run alone, in any order, and again.
type Job struct {
	// Bytes is what the job writes, to Files, which are indices into the plan's.
	Bytes int64
	Files []int

	group        *group
	gathered     bool
	first, count int // of the group's tiles
	copies       int // how often it writes each element, rounded down
}

// A group is a set of flows of one shape that are cut into the same tiles, because their rows
// interleave in a source or a target. Most groups have one flow.
type group struct {
	flows []*flow
	shape tensor.Shape
	// A tile is read at once, and written a window at a time. They differ only when transposing.
	tile, window tensor.Shape
}

// Jobs divides the writing of the wanted files into jobs. A transposed matrix is taken in bands of
// at most bandBytes. The result depends on nothing else.
func (p *Plan) Jobs(wanted func(file int) bool, bandBytes int) []Job {
	return p.jobs(wanted, cutting{bandBytes: bandBytes, jobBytes: jobBytes, shortRunBytes: shortRunBytes})
}

// cutting says how a plan is cut into jobs.
type cutting struct {
	bandBytes, jobBytes, shortRunBytes int
	gathered                           bool
}

func (p *Plan) jobs(wanted func(file int) bool, c cutting) []Job {
	groups := p.groups(wanted, c.shortRunBytes)
	byGroup, _ := inParallel(len(groups), func(i int) ([]Job, error) { return p.jobsOf(groups[i], c), nil })
	jobs := slices.Concat(byGroup...)
	// Replicated weights go first. Their jobs write to many files, and writes to one file take a lock,
	// so later on they would hold up the workers that each keep to one file.
	slices.SortStableFunc(jobs, func(a, b Job) int { return cmp.Compare(b.copies, a.copies) })
	return jobs
}

func (p *Plan) jobsOf(g *group, c cutting) (jobs []Job) {
	g.cut(c)
	tiles, perJob := countTiles(g.shape, g.tile), max(1, c.jobBytes/g.tileBytes())
	for first := 0; first < tiles; first += perJob {
		job := Job{group: g, gathered: c.gathered, first: first, count: min(perJob, tiles-first)}
		if p.measure(&job); job.Bytes > 0 {
			jobs = append(jobs, job)
		}
	}
	return jobs
}

// Memory returns about how many bytes of buffers the job needs.
func (j Job) Memory() int {
	g := j.group
	tile, window := g.tileBytes(), g.window.Elements()*g.elementBytes()
	if j.gathered {
		tile *= j.count
	}
	if !slices.ContainsFunc(g.flows, func(f *flow) bool { return packedIn(f.value) == nil }) {
		tile = tile/3 + window // Four-bit codes and their scales take less than a third of BF16.
	}
	return tile + window + 2*windowBytes
}

func (p *Plan) measure(job *Job) {
	g := job.group
	var read, written int
	for number := job.first; number < job.first+job.count; number++ {
		tile := tileAt(tensor.Whole(g.shape), g.tile, number)
		for _, f := range g.flows {
			tile := f.under(tile)
			read += tile.Size.Elements()
			for i := range f.targets {
				t := &f.targets[i]
				if elements := overlapElements(t.box, tile); elements > 0 {
					written += elements
					job.Bytes += int64(elements * p.tensorOf(t).DType.Size())
					if !slices.Contains(job.Files, int(t.file)) {
						job.Files = append(job.Files, int(t.file))
					}
				}
			}
		}
	}
	job.copies = max(1, written/max(1, read))
}

func overlapElements(a, b tensor.Box) int {
	elements := 1
	for axis := range a.Start {
		elements *= max(0, min(a.End(axis), b.End(axis))-max(a.Start[axis], b.Start[axis]))
	}
	return elements
}

func (p *Plan) tensorOf(t *target) *Tensor { return &p.Files[t.file].Tensors[t.tensor] }

// viewOf describes a piece of a target as a view of its tensor's bytes.
func (p *Plan) viewOf(t *target, part piece) tensor.View {
	info := p.tensorOf(t).Info
	info.Shape = part.box.Size
	return tensor.View{Info: info, Offset: int64(part.offset * info.DType.Size()), Strides: part.strides}
}

// A span is the byte range of a source file or target tensor in which a flow's short rows lie, with gaps between.
type span struct {
	place      any
	start, end int64
	flow       int
}

// groups returns the flows into the wanted files, joining those whose short rows interleave.
func (p *Plan) groups(wanted func(file int) bool, shortRunBytes int) []*group {
	var flows []*flow
	var spans []span
	note := func(place any, view tensor.View) {
		if s := loneSlab(view, 0, true); s.repeats != nil && s.run < shortRunBytes {
			spans = append(spans, span{place, view.Offset, spanEnd(view), len(flows) - 1})
		}
	}
	unwanted := func(t target) bool { return !wanted(int(t.file)) }
	for _, f := range p.flows {
		if slices.ContainsFunc(f.targets, unwanted) {
			f = &flow{f.name, f.value, slices.DeleteFunc(slices.Clone(f.targets), unwanted)}
		}
		if len(f.targets) == 0 {
			continue
		}
		flows = append(flows, f)
		for i := range f.targets {
			if t := &f.targets[i]; t.box.Size.Span(t.strides) != t.box.Size.Elements() {
				note(p.tensorOf(t), p.viewOf(t, t.piece))
			}
		}
		if stored := readFrom(f.value); stored != nil {
			for _, c := range stored.chunks {
				if c.View.Shape.Span(c.View.Strides) != c.View.Shape.Elements() {
					note(c.View.File, c.View)
				}
			}
		}
	}
	leader := joinOverlapping(flows, slices.Concat(spans, roundingSpans(flows), encodingSpans(flows)))
	var groups []*group
	for _, members := range partition(len(flows), leader) {
		g := &group{shape: flows[members[0]].frame().Shape()}
		for _, i := range members {
			g.flows = append(g.flows, flows[i])
		}
		groups = append(groups, g)
	}
	return groups
}

// joinOverlapping is a union-find over flows of one shape whose spans overlap. It returns the find.
func joinOverlapping(flows []*flow, spans []span) func(flow int) int {
	parent := rowMajor(len(flows))
	leader := func(i int) int {
		for parent[i] != i {
			parent[i] = parent[parent[i]]
			i = parent[i]
		}
		return i
	}
	for _, indices := range partition(len(spans), func(i int) any { return spans[i].place }) {
		slices.SortStableFunc(indices, func(a, b int) int { return cmp.Compare(spans[a].start, spans[b].start) })
		for i := 1; i < len(indices); i++ {
			a, b := spans[indices[i-1]], spans[indices[i]]
			if b.start < a.end && flows[a.flow].frame().Shape().Equal(flows[b.flow].frame().Shape()) {
				parent[leader(b.flow)] = leader(a.flow)
			}
		}
	}
	return leader
}

// uncast returns the stored value that v is, is a cast of or proves the rounding of, or nil.
func uncast(v Value) *Stored {
	if master, _ := storedRounding(v); master != nil {
		return master
	}
	if c, ok := v.(*cast); ok {
		v = c.Value
	}
	stored, _ := v.(*Stored)
	return stored
}

// readFrom returns the stored value whose bytes make up most of a tile of v, or nil.
func readFrom(v Value) *Stored {
	if operands := packedIn(v); operands != nil {
		return operands[0]
	}
	return uncast(v)
}

// elementBytes returns the bytes that one index of the group's shape takes in the read buffer.
func (g *group) elementBytes() int {
	size := 0
	for _, f := range g.flows {
		if stored := uncast(f.value); stored != nil {
			size += stored.DType().Size()
		} else if e := f.tiled(); e != nil && e.index == 0 {
			size += e.Matrix.DType().Size() + 1 // the weights, and at most a byte of codes and scales
		} else if e == nil {
			size += f.value.DType().Size()
		}
	}
	return cmp.Or(size, tensor.F32.Size()) // A part may write scales alone.
}

func (g *group) tileBytes() int { return g.tile.Elements() * g.elementBytes() }

// cut chooses the group's tile and window from the memory orders of its first source and target.
func (g *group) cut(c cutting) {
	f := g.flows[0]
	from, to := storedOrder(f.frame()), outerFirst(g.shape, f.targets[0].strides)
	read, written := innermost(g.shape, from), innermost(g.shape, to)
	g.tile = tileShape(g.extent(c, read, written), from, to, g.elementBytes(), windowBytes*g.fanOut(to), c.bandBytes)
	if c.gathered && read != written {
		// Short writes cost less than short reads, so the band runs the other way.
		g.tile[read], g.tile[written] = evenly(g.shape[read], c.bandBytes/g.elementBytes()), 1
		g.tile[written] = evenly(g.shape[written], c.bandBytes/g.tileBytes())
	}
	encodes := g.alignToSchemes()
	g.window = g.tile
	if read != written && !encodes {
		g.window = bandShape(g.tile, to, max(windowBytes/g.elementBytes(), minTransposedRows*g.tile[written]))
	}
}

// extent returns the shape to cut evenly into tiles. It prefers one rank's share, so that each tile goes to
// one file. If that would make the reads much shorter, it returns the whole matrix.
func (g *group) extent(c cutting, read, written int) tensor.Shape {
	f := g.flows[0]
	share := f.targets[0].box.Size
	bytes := share.Elements() * g.elementBytes()
	wholeRows := read == written && bytes >= windowBytes/2 && share[read] == g.shape[read]
	severalBands := read != written && bytes > c.bandBytes
	if (wholeRows || severalBands) && !c.gathered && f.tiled() == nil {
		return share
	}
	return g.shape
}

// fanOut returns how many windows to take at once. The more ranks share a row, the more it takes, so
// that each rank still gets large reads and writes.
func (g *group) fanOut(order []int) int {
	f, axis := g.flows[0], innermost(g.shape, order)
	if len(g.shape) < 2 || axis == noAxis || f.tiled() != nil {
		return 1
	}
	narrowest := f.targets[0].box.Size[axis]
	if stored := uncast(f.value); stored != nil {
		narrowest = min(narrowest, stored.chunks[0].Box.Size[axis])
	}
	return min(max(g.shape[axis]/narrowest/2, 1), maxFanOut)
}

func innermost(shape tensor.Shape, order []int) int {
	for _, axis := range slices.Backward(order) {
		if shape[axis] > 1 {
			return axis
		}
	}
	return noAxis
}

// tileShape cuts a tensor that is read in one order and written in another. If the orders agree it
// takes a window of whole rows. If not it takes the whole matrix, or else a band that is as wide as
// memory allows and makes whole rows of the target.
func tileShape(shape tensor.Shape, from, to []int, elementBytes, window, band int) tensor.Shape {
	read, written := innermost(shape, from), innermost(shape, to)
	if read == written {
		return bandShape(shape, to, window/elementBytes)
	}
	tile, limit := bandShape(shape, to, 1), max(1, band/elementBytes)
	tile[read] = evenly(shape[read], max(limit/shape[written], min(limit, minBandRunBytes/elementBytes)))
	tile[written] = evenly(shape[written], limit/tile[read])
	return tile
}

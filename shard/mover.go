package shard

import (
	"context"
	"fmt"

	"github.com/moeckpt/moeckpt/tensor"
)

// Sink receives bytes of one of a plan's tensors, at an offset within that tensor.
// The data is valid only until it returns.
type Sink func(file, tensor int, offset int64, data []byte) error

// Mover runs jobs, one at a time, and keeps its buffers between them.
type Mover struct {
	plan *Plan
	sink Sink
	// copySink may be nil.
	copySink CopySink
	// in holds a tile, and the others a window.
	in, decoded, out arena
}

// NewMover returns a Mover that hands what it makes to sink. It reads into buffer, and allocates
// only for a job whose Memory is more than that.
func (p *Plan) NewMover(sink Sink, buffer []byte) *Mover {
	return &Mover{plan: p, sink: sink, in: arena{memory: buffer}}
}

// Run does one job.
func (m *Mover) Run(ctx context.Context, job Job) error {
	g := job.group
	for next := range quietestFirst(m.plan.traffic, job.loads(), func(l load) int32 { return l.file }) {
		if err := ctx.Err(); err != nil {
			return err
		}
		sources, err := m.load(g, next.box)
		if err != nil {
			return err
		}
		for tile := range tiles(next.box, g.tile) {
			if err := g.proveRoundings(tile, sources); err != nil {
				return err
			}
			for window := range tiles(tile, g.window) {
				if err := m.store(g, window, sources); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// A write is the part of a target that lies in a window.
type write struct {
	*target
	flow   *flow
	box    tensor.Box
	source []part
}

// store writes a window of what was loaded to every target that takes some of it.
func (m *Mover) store(g *group, window tensor.Box, sources []loaded) error {
	m.decoded.reset()
	var writes []write
	var views []tensor.View
	for i, f := range g.flows {
		window := f.under(window)
		parts, err := sources[i].window(f, window, &m.decoded)
		if err != nil {
			return err
		}
		for j := range f.targets {
			t := &f.targets[j]
			if box, ok := t.box.Intersect(window); ok {
				writes, views = append(writes, write{t, f, box, parts}), append(views, m.plan.viewOf(t, t.part(box)))
			}
		}
	}
	byTensor := partition(len(writes), func(i int) *Tensor { return m.plan.tensorOf(writes[i].target) })
	for indices := range quietestFirst(m.plan.traffic, byTensor, func(indices []int) int32 { return writes[indices[0]].file }) {
		for _, s := range slabsOf(views, indices, true) {
			buffer, err := m.assemble(s, writes, views)
			if err != nil {
				return err
			}
			to := writes[s.members[0].index]
			if origins := m.originsOf(s, writes, views); origins != nil {
				err = m.storeCopies(to, s.offset, buffer, origins)
			} else {
				err = s.each(buffer, func(data []byte, offset int64) error { return m.sink(int(to.file), int(to.tensor), offset, data) })
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// assemble returns the bytes of a slab: those that were read, if they are already in order.
func (m *Mover) assemble(s slab, writes []write, views []tensor.View) ([]byte, error) {
	if len(s.members) == 1 {
		only := s.members[0]
		w := writes[only.index]
		for _, p := range w.source {
			within := w.box.Within(p.box)
			if within.Inside(p.box.Size) && p.block.DType == views[only.index].DType && packedAlike(w.box.Size, only.strides, p.block.Strides) {
				return p.block.Slice(within).Bytes(), nil
			}
		}
	}
	m.out.reset()
	buffer := m.out.take(s.size())
	for _, member := range s.members {
		w, dst := writes[member.index], member.block(views[member.index], buffer)
		if err := copyParts(dst, w.box, w.source); err != nil {
			return nil, fmt.Errorf("%s: %w", w.flow.name, err)
		}
	}
	return buffer, nil
}

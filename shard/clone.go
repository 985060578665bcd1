package shard

import (
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

const (
	// CloneBlock is the unit in which file systems share data. Only bytes that have the same offset
	// within a block in the source and in the output can be shared.
	CloneBlock = 4096
	// MinCloneBytes is the shortest run that is worth sharing.
	MinCloneBytes = 16 * CloneBlock
)

// CopySink is a Sink for data that lies unchanged in a source file, from the offset at on.
type CopySink func(file, tensor int, offset int64, data []byte, source tensor.File, at int64) error

// OnCopy makes the Mover hand such data to sink, and not to its Sink.
func (m *Mover) OnCopy(sink CopySink) { m.copySink = sink }

// originOf returns where a source holds the very bytes of a slab, if one does and there is a CopySink.
func (m *Mover) originOf(s slab, writes []write, views []tensor.View) (tensor.View, bool) {
	if m.copySink == nil || len(s.members) > 1 || s.repeats != nil {
		return tensor.View{}, false
	}
	only := s.members[0]
	w := writes[only.index]
	for _, p := range w.source {
		if within := w.box.Within(p.box); p.origin != nil && within.Inside(p.box.Size) {
			from := p.origin.Slice(within)
			return from, from.DType == views[only.index].DType && packedAlike(w.box.Size, only.strides, from.Strides)
		}
	}
	return tensor.View{}, false
}

// copiedRuns yields the long runs of a piece that a source holds byte for byte: the offset of each in its
// tensor, and in its source.
func copiedRuns(v Value, p piece, dtype tensor.DType, yield func(offset, at, size int64)) {
	stored := uncast(v)
	if stored == nil || stored.DType() != dtype || v.DType() != dtype {
		return
	}
	for chunk := range stored.within(p.box) {
		if to := p.part(chunk.Box); chunk.View.Size() >= MinCloneBytes && packedAlike(chunk.Box.Size, to.strides, chunk.View.Strides) {
			yield(int64(to.offset*dtype.Size()), chunk.View.Offset, chunk.View.Size())
		}
	}
}

// ClonePhase returns the offset within a block at which a tensor should begin, so that most of it can be
// shared with its sources. It reports false if none can.
func (vs Values) ClonePhase(t Tensor) (phase int64, ok bool) {
	type candidate struct{ phase, bytes int64 }
	var candidates []candidate
	// An error in the expression is the planner's to report.
	_ = t.Expr.pieces(tensor.Whole(t.Shape), t.Shape.Strides(), func(p piece) error {
		if p.param == nil {
			return nil
		}
		copiedRuns(vs.of(p.param), p, t.DType, func(offset, at, size int64) {
			phase := (at - offset) & (CloneBlock - 1)
			i := slices.IndexFunc(candidates, func(c candidate) bool { return c.phase == phase })
			if i < 0 {
				i, candidates = len(candidates), append(candidates, candidate{phase: phase})
			}
			candidates[i].bytes += size
		})
		return nil
	})
	var best candidate
	for _, c := range candidates {
		if c.bytes > best.bytes {
			best = c
		}
	}
	return best.phase, best.bytes > 0
}

// Cloneable returns about how many bytes of the output can be shared with the sources.
func (p *Plan) Cloneable() (total int64) {
	for _, f := range p.flows {
		for i := range f.targets {
			t := &f.targets[i]
			start := p.Files[t.file].Image.Offsets[t.tensor]
			copiedRuns(f.value, t.piece, p.tensorOf(t).DType, func(offset, at, size int64) {
				if (start+offset-at)%CloneBlock == 0 {
					total += size - CloneBlock*(1+size/(jobBytes/4)) // A block at the end of each job is copied.
				}
			})
		}
	}
	return total
}

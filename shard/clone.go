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

// An origin is a run of a source file, and its offset in a slab.
type origin struct {
	tensor.View
	start int64
}

// originsOf returns the runs of sources that make up a slab byte for byte, if some do and there is a CopySink.
// There are several where the slab crosses from one rank's rows to the next one's.
func (m *Mover) originsOf(s slab, writes []write, views []tensor.View) (origins []origin) {
	if m.copySink == nil || len(s.members) > 1 || s.repeats != nil {
		return nil
	}
	only := s.members[0]
	w, dtype, covered := writes[only.index], views[only.index].DType, int64(0)
	for _, p := range w.source {
		box, ok := w.box.Intersect(p.box)
		if !ok || p.origin == nil {
			continue
		}
		from, to := p.origin.Slice(box.Within(p.box)), piece{box: w.box, strides: only.strides}.part(box)
		if from.DType == dtype && packedAlike(box.Size, only.strides, from.Strides) {
			origins, covered = append(origins, origin{from, int64(to.offset * dtype.Size())}), covered+from.Size()
		}
	}
	if covered != int64(s.size()) {
		return nil
	}
	return origins
}

// storeCopies hands the bytes of a slab to the CopySink, an origin at a time.
func (m *Mover) storeCopies(to write, offset int64, data []byte, origins []origin) error {
	for _, o := range origins {
		if err := m.copySink(int(to.file), int(to.tensor), offset+o.start, data[o.start:][:o.Size()], o.File, o.Offset); err != nil {
			return err
		}
	}
	return nil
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

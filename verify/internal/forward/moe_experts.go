package forward

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// The sides go through their experts in step, a few at a time, so that the bytes of both are on the device
// together and can be compared there.

// rankExperts is what one rank holds of a few experts, on its way to the device.
type rankExperts struct {
	// side is an index into the pass's.
	side, first, count int
	gate, up, down     *stack
}

// queueExperts returns the experts of all sides, in the order in which they must run.
func (p *pass) queueExperts(blocks []*moeBlock) (queued []rankExperts) {
	a := blocks[0]
	together := max(1, p.loader.PieceBytes()/max(1, 4*a.Width*a.ExpertInput(a.spec.Hidden))) // half a piece, in BF16
	for first := 0; first < a.Experts && p.loader.Err() == nil; first += together {
		for side, m := range blocks {
			for _, rank := range m.view.Experts {
				if from, to := max(first, rank.First), min(first+together, rank.First+len(rank.Experts)); from < to {
					own := m.queueRank(rank.Experts[from-rank.First:to-rank.First], rank.Experts[0][model.Up].Len(0))
					own.side, own.first = side, from
					queued = append(queued, own)
				}
			}
		}
	}
	return queued
}

func (m *moeBlock) checkRank(rank rankview.ExpertRank) {
	if rank.Zeros != 0 && (rank.Zeros < 0 || rank.FirstZero < m.Experts || rank.FirstZero+rank.Zeros > m.routed()) {
		m.failf("a rank has zero experts %d to %d; the model has %d, after %d others", rank.FirstZero, rank.FirstZero+rank.Zeros-1, m.ZeroExperts, m.Experts)
	}
	if len(rank.Experts) > 0 && (rank.First < 0 || rank.First+len(rank.Experts) > m.Experts) {
		m.failf("%v: a rank has experts %d to %d of %d", rank.Experts[0][model.Up], rank.First, rank.First+len(rank.Experts)-1, m.Experts)
	}
}

func (m *moeBlock) queueRank(experts []rankview.Share, width int) rankExperts {
	stackOf := func(role, bias model.Role, out, in int) *stack {
		return m.stack(rankview.Copies(experts, role), rankview.Copies(experts, bias), role, out, in)
	}
	own, hidden := rankExperts{count: len(experts)}, m.ExpertInput(m.spec.Hidden)
	if m.Activation.Gated() {
		own.gate = stackOf(model.Gate, model.GateBias, width, hidden)
	}
	own.up = stackOf(model.Up, model.UpBias, width, hidden)
	own.down = stackOf(model.Down, model.DownBias, hidden, width)
	return own
}

// rowsOf returns the input and the output of a run of experts.
func (r *moeRun) rowsOf(first, count int) (x, y matrix) {
	start, rows := r.bounds[first], r.bounds[first+count]-r.bounds[first]
	return r.gathered.RowRange(start, rows), r.sorted.RowRange(start, rows)
}

// runExperts adds what a rank computes for some experts to their rows of sorted.
func (r *moeRun) runExperts(own rankExperts) {
	defer r.scope()()
	local := make([]float32, own.count+1)
	for i := range local {
		local[i] = float32(r.bounds[own.first+i] - r.bounds[own.first])
	}
	offsets := r.uploadRow(local)
	x, y := r.rowsOf(own.first, own.count)
	own.down.addProduct(y, r.activated(own.gate, own.up, x, offsets, r.function), offsets)
}

package forward

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// A probe is a result inside a block that is judged by itself, because a short input may never carry it to the
// block's output. What every rank of both sides computes is held against what A's first rank did.
type probe struct {
	name string
	// roles lists the weights behind it.
	roles []model.Role
	want  table
	worst outcome.Distance
}

// probes is what the sides of one block have in common.
type probes struct {
	all []*probe
	// chosen is the choice of A's indexer, which keeps topK keys.
	chosen selection
	topK   int
	// recorded is the choice in the recording, if it has one. It settles gaps up to this share of a token's largest score.
	recorded table
	margin   float32
}

// withProbes returns a kind whose computations may call block.probes.see.
func withProbes(k kind) kind {
	k.pair = func(p *pass, result *outcome.Layer, sides []block) computation {
		shared := &probes{margin: float32(p.Limits.Recorded)}
		if ids := p.recordedIDs(); len(ids) > 0 && p.Expect.Keys[result.Layer].Rows() == len(ids) {
			shared.recorded = p.Expect.Keys[result.Layer]
		}
		for i := range sides {
			sides[i].probes = shared
		}
		return p.compared(result, sides, func(s *side, b block) computation {
			run := k.prepare(s, b)
			return func(dst, x matrix) {
				if run(dst, x); s == p.last() {
					shared.judge(p, result, sides)
				}
			}
		}, func(b block) located { return b.allInputs()[0] })
	}
	return k
}

// see takes one rank's result, of which the first rows come from A's input.
func (ps *probes) see(name string, roles []model.Role, got table) {
	i := slices.IndexFunc(ps.all, func(p *probe) bool { return p.name == name })
	if i < 0 {
		i, ps.all = len(ps.all), append(ps.all, &probe{name: name, roles: roles, want: got})
	}
	var d outcome.Distance
	p := ps.all[i]
	for n, want := range p.want.Values {
		gap := float64(want)
		if got.Cols == p.want.Cols {
			gap -= float64(got.Values[n])
		}
		d.Add(outcome.Distance{Gap: gap * gap, Norm: float64(want) * float64(want)})
	}
	if p.worst.Relative().Finite() && !(d.Gap < p.worst.Gap) {
		p.worst = d
	}
}

func (ps *probes) judge(p *pass, result *outcome.Layer, sides []block) {
	for _, probe := range ps.all {
		p.judge(lists.Map(sides, func(_ int, b block) located { return b.partInputs(probe.name, probe.roles) }), &result.Blocks, probe.worst)
	}
	if p.result.Recording != nil && ps.chosen != nil {
		p.result.Recording.Keys[result.Layer] = ps.chosen.table()
	}
}

// partInputs is inputs for a part of a block that has a name of its own.
func (b block) partInputs(name string, roles []model.Role) located {
	b.Ranks = lists.Map(b.Ranks, func(_ int, rank rankview.Share) rankview.Share {
		part := rankview.Share{}
		for _, role := range roles {
			part[role] = rank[role]
		}
		return part
	})
	return located{b.place(name), b.inputs("").Inputs}
}

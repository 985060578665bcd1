package megatron

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// A Fit is a grid that takes a given number of GPUs, with what its fullest rank holds. Gradients and
// activations come on top.
type Fit struct {
	// Grid has in DP the replicas of the weights outside the experts.
	Grid        layouts.Grid `json:"grid"`
	WeightBytes int64        `json:"weight_bytes"`
	// OptimizerBytes are those of the distributed optimizer: Adam's two moments and a master copy, in
	// float32, shared among a weight's replicas.
	OptimizerBytes int64 `json:"optimizer_bytes"`
}

func (f Fit) bytes() int64 { return f.WeightBytes + f.OptimizerBytes }

// Fits lists the grids on which Megatron can train a model with exactly that many GPUs, the smallest first.
func Fits(m *model.Model, gpus int) ([]Fit, error) {
	if gpus < 1 || gpus > grid.MaxRanks {
		return nil, fmt.Errorf("--gpus %d is out of range; valid: 1 to %d", gpus, grid.MaxRanks)
	}
	if m.Spec == nil {
		return nil, errors.New("--gpus needs a model of a known family")
	}
	p, err := trainerOf(m)
	if err != nil {
		return nil, err
	}
	fits := []Fit{}
	for _, tp := range layouts.Divisors(gpus) {
		if p.checkTP(tp) != nil {
			continue
		}
		loads := p.loadsAt(tp)
		for _, pp := range layouts.Divisors(gpus / tp) {
			for _, ep := range layouts.Divisors(gpus / pp) {
				for _, etp := range layouts.Divisors(gpus / pp / ep) {
					if g, err := p.chooseGrid(layouts.Grid{TP: tp, PP: pp, EP: ep, ETP: etp}, grid.Grid{}); err == nil && g.ETP == etp {
						fits = append(fits, p.fullestRank(g, gpus, loads))
					}
				}
			}
		}
	}
	slices.SortStableFunc(fits, func(a, b Fit) int { return cmp.Or(cmp.Compare(a.bytes(), b.bytes()), a.Grid.ETP-b.Grid.ETP) })
	return fits, nil
}

// trainerOf returns a plan, still without a grid, for the first layout that can hold a model.
func trainerOf(m *model.Model) (p *plan, first error) {
	for _, l := range []*layout{Dist.(*layout), MindSpeed.(*layout)} {
		p = &plan{layout: l, model: m, arch: blocks.Summarise(m.Spec, l.framework), dialect: l.defaultDialect()}
		err := p.arch.Check()
		if err == nil && l.refusal(p.arch, p.dialect) != "" {
			err = errors.New(l.refusal(p.arch, p.dialect))
		}
		if err == nil {
			return p, nil
		}
		first = cmp.Or(first, fmt.Errorf("--gpus lists Megatron's grids, and %w", l.cannotHold(err)))
	}
	return nil, first
}

// A load counts the elements that a rank holds of a pipeline chunk: outside the experts, and in one whole expert.
type load struct{ dense, expert int64 }

// loadsAt returns what a tensor rank holds of any chunk. Each layer is placed only once.
func (p *plan) loadsAt(tp int) func(grid.Chunk) load {
	step := max(p.dialect.VocabMultiple, 1) * tp
	site, known := p.site(), map[grid.Chunk]load{}
	site.Dist, site.VocabRows = false, arith.RoundUp(p.arch.Vocab, step)
	placed := func(chunk grid.Chunk) load {
		l, ok := known[chunk]
		if ok {
			return l
		}
		for _, placement := range blocks.Place(site.On(grid.Grid{TP: tp, EP: max(p.arch.MoE.Experts, 1), ETP: 1}, grid.Rank{}, chunk)) {
			if elements := int64(placement.Expr.Shape().Elements()); strings.Contains(placement.Name, ".experts.") {
				l.expert += elements
			} else {
				l.dense += elements
			}
		}
		known[chunk] = l
		return l
	}
	return func(chunk grid.Chunk) load {
		ends := chunk
		ends.FirstLayer, ends.Layers = 0, 0
		total := placed(ends)
		for n := range chunk.Layers {
			layer := placed(grid.Chunk{FirstLayer: chunk.FirstLayer + n, Layers: 1})
			total = load{total.dense + layer.dense, total.expert + layer.expert}
		}
		return total
	}
}

func (p *plan) fullestRank(g grid.Grid, gpus int, loads func(grid.Chunk) load) Fit {
	dp, expertDP := gpus/g.PP/g.TP, gpus/g.PP/g.EP/g.ETP
	stateBytes := int64(3 * tensor.F32.Size())
	if p.dtype() == tensor.F32 { // The weights are their own master copy.
		stateBytes -= int64(tensor.F32.Size())
	}
	var fullest Fit
	for stage := range g.PP {
		l := loads(g.Chunk(stage, 0, false))
		experts := l.expert * int64(p.arch.MoE.Experts/g.EP) / int64(g.ETP)
		rank := Fit{WeightBytes: (l.dense + experts) * int64(p.dtype().Size()), OptimizerBytes: stateBytes*l.dense/int64(dp) + stateBytes*experts/int64(expertDP)}
		if rank.bytes() > fullest.bytes() {
			fullest = rank
		}
	}
	fullest.Grid = g.Public()
	fullest.Grid.DP = dp
	return fullest
}

package megatron

import (
	"cmp"
	"errors"
	"fmt"
	"maps"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/optim"
	"github.com/moeckpt/moeckpt/shard"
)

// planOptimizer decides how the training state is written, if there is any.
func (p *plan) planOptimizer(target layouts.Target) (err error) {
	form, t := target.Dialect.OptimizerForm, target.Training
	if t == nil {
		return cond.Pick(form == "", nil, errors.New("--optimizer-form says how training state is written, and none is carried; convert needs --with-optimizer"))
	}
	run := optim.RunOf(t)
	if asked := target.Dialect.Iteration; asked != 0 && asked != run.Iteration() {
		return fmt.Errorf("--iteration %d: the training state is that of iteration %d; leave the flag out, or add --weights-only", asked, run.Iteration())
	}
	if err := p.fill.AddStates(p.model, t); err != nil {
		return err
	}
	maps.Copy(p.own, p.fill.Values)
	// Only a reshard within one container keeps the plain optimizer unasked, since named state is the default of torch_dist.
	if source := nativeOf(target.Source); target.Reshard && run.IsPlain() && source != nil && source.layout.dist == p.layout.dist {
		form = cmp.Or(form, optim.Plain)
	}
	site := p.site()
	site.Dist = false
	m := optim.Model{
		Spec: p.arch.Spec, Grid: p.grid, Weights: p.values(),
		Rank: func(stage int, rank grid.Rank) [][]shard.Placement {
			return p.layout.placeRank(site, p.grid, stage, rank)
		},
	}
	p.iteration = run.Iteration()
	p.optimizer, err = optim.NewWriter(run, m, p.layout.dist, form, target.Grid.DP)
	return err
}

// describeStart says where a run from the output begins.
func (p *plan) describeStart(source *layouts.Checkpoint) {
	if p.optimizer != nil {
		p.optimizer.Describe(&p.settings)
		p.comment(p.optimizer.Comments()...)
		p.warn(p.optimizer.Warnings()...)
		return
	}
	p.resetCounters()
	first := cond.Pick(p.iteration == p.layout.iteration, 0, p.iteration) // a converter's own number counts no steps
	if source != nil && source.Iteration > 0 && !p.keepsPlace {
		p.warn(fmt.Sprintf("the source is at iteration %d, but the output holds weights only: "+
			"a run from it starts over, at iteration %d and the first sample, with a new optimizer and learning-rate schedule", source.Iteration, first))
	}
	if first > 0 { // In an iter_N directory Megatron expects more than weights.
		p.comment(fmt.Sprintf("There is no optimizer state. A run counts on from iteration %d, or with --finetune from 0.", first))
		for _, part := range []string{"optim", "rng"} {
			p.settings.Record("no_save_"+part, true)
			p.settings.Flag("--no-load-"+part, true)
		}
	}
}

package optim

import (
	"context"
	"fmt"
	"path"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// readTorch reads the forms that have a directory for each rank.
func (r *reader) readTorch(ctx context.Context) error {
	ranks := slices.Concat(r.Saved.Stages...)
	links, err := countLinks(ranks[0].File, ranks[0].Optimizer)
	if err != nil {
		return err
	}
	order := r.Grid.Ranks()
	saves := func(rank *disk.Rank, link int) bool {
		return slices.Index(order, rank.Rank) < savingRanks(r.Grid, link)
	}
	ranks = slices.DeleteFunc(ranks, func(rank *disk.Rank) bool { return !saves(rank, 0) && !saves(rank, links-1) })

	files, flat, err := r.readFlatFiles(ctx, ranks)
	if err != nil {
		return err
	}
	for i, rank := range ranks {
		s, err := r.share(rank.Stage, rank.Rank, r.Rank(rank.Stage, rank.Rank))
		if err != nil {
			return err
		}
		chain, buffers := linksOf(rank.Optimizer), flat[i:i+1]
		if links > 1 {
			buffers = items(flat[i])
		}
		if len(chain) != links || r.run.form == Distributed && len(buffers) != links {
			return fmt.Errorf("%s: the optimizer is not a chain of %d, as in %s; all ranks must come from one save", rank.File, links, ranks[0].File)
		}
		for link, saved := range chain {
			err := r.addLink(rank.File, saved)
			switch {
			case err != nil:
			case r.run.form == Plain:
				err = r.readPlain(rank.File, saved, s.ofLink(link, links))
			case saves(rank, link):
				err = r.readBuffers(files[i], buffers[link], pack(s.ofLink(link, links), r.run.bucketing.bucketLimit(s)))
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// readFlatFiles returns the path and the contents of each rank's distrib_optim.pt. They are empty for the plain optimizer.
func (r *reader) readFlatFiles(ctx context.Context, ranks []*disk.Rank) (paths []string, contents []any, err error) {
	paths, contents = make([]string, len(ranks)), make([]any, len(ranks))
	if r.run.form == Distributed {
		err = workers.Each(ctx, disk.ParallelOpens, len(ranks), func(i int) (err error) {
			paths[i], contents[i], err = disk.ReadTorchFile(r.Dir, path.Join(r.Grid.Directory(ranks[i].Stage, ranks[i].Rank), flatFile))
			return err
		})
	}
	return paths, contents, err
}

// readPlain reads one link of the plain optimizer. A group numbers its members, and lists the masters of those that are not float32.
func (r *reader) readPlain(where string, link any, chunks [][]parameter) error {
	if r.run.hasCustomGroups() {
		return fmt.Errorf("%s: %w", where, errCustomGroups)
	}
	moments, allMasters := numbered(get(adamOf(link), "state")), items(get(link, mastersKey))
	for i, saved := range items(get(adamOf(link), "param_groups")) {
		g, err := parseGroup(saved)
		if err != nil {
			return err
		}
		members := r.run.members(g, chunks)
		numbers, _ := pickle.AsInts(get(saved, "params"))
		if len(numbers) != len(members) {
			return fmt.Errorf("%s: the group with wd_mult %v has %d parameters, but the model has %d such; %s", where, g["wd_mult"], len(numbers), len(members), frozenNote)
		}
		var masters []any
		if i < len(allMasters) {
			masters = items(allMasters[i])
		}
		for j, p := range members {
			entry := moments[numbers[j]]
			states := map[model.State]any{model.ExpAvg: get(entry, "exp_avg"), model.ExpAvgSq: get(entry, "exp_avg_sq")}
			if p.DType != tensor.F32 && len(masters) > 0 {
				states[model.Master], masters = masters[0], masters[1:]
			}
			if err := r.bindPlain(where, p, states); err != nil {
				return err
			}
			// torch's own Adam counts steps here, and alike for all.
			if j == 0 {
				if err := r.run.addStep(get(entry, "step")); err != nil {
					return fmt.Errorf("%s: %w", where, err)
				}
			}
		}
	}
	return nil
}

func (r *reader) bindPlain(where string, p parameter, states map[model.State]any) error {
	for _, state := range model.OptimizerStates() {
		view, stored := states[state].(tensor.View)
		if !stored {
			continue // values names the parameter
		}
		view.Name = state.Of(p.Name)
		if err := r.bind(where, p.Name, state, p.Expr, view.Shape, []shard.Chunk{{Box: tensor.Whole(view.Shape), View: view}}); err != nil {
			return err
		}
	}
	return nil
}

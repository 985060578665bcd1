package optim

import (
	"fmt"
	"path"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A Rank is the state in one directory of a torch checkpoint.
type Rank struct {
	// Optimizer is the entry of that name in the file of the weights. It refers to Tensors by number.
	Optimizer any
	Tensors   []shard.Tensor
	// Files has distrib_optim.pt, if the rank saves one.
	Files []shard.File
}

// tensors gathers those of one file.
type tensors []shard.Tensor

func (all *tensors) add(name string, e shard.Expr) torchzip.Tensor {
	*all = append(*all, shard.Tensor{Info: tensor.Info{Name: name, DType: tensor.F32, Shape: e.Shape()}, Expr: e})
	return torchzip.Tensor(len(*all) - 1)
}

// Torch lays out the state of the rank with this number in Grid.Ranks. placed has the weights of its virtual stages.
func (w *Writer) Torch(directory string, stage, number int, rank grid.Rank, placed [][]shard.Placement) (Rank, error) {
	s, err := w.model.share(stage, rank, placed)
	if err != nil {
		return Rank{}, err
	}
	var held tensors
	links, flat := make([]any, w.links), make([]any, w.links)
	for link := range links {
		if w.Form == Plain {
			if links[link], err = w.plainLink(&held, link, s.ofLink(link, w.links)); err != nil {
				return Rank{}, err
			}
			continue
		}
		if links[link] = w.wrap(w.settings(link)); number < savingRanks(w.model.Grid, link) {
			flat[link] = w.flatLink(&held, w.buffers(s, link))
		}
	}
	saved := Rank{Optimizer: chainOf(links, false)}
	if !slices.ContainsFunc(flat, func(link any) bool { return link != nil }) {
		saved.Tensors = held
		return saved, nil
	}
	file := shard.File{Path: path.Join(directory, flatFile), Tensors: held}
	if file.Image, err = torchzip.Image(chainOf(flat, false), shard.Infos(held)); err != nil {
		return Rank{}, fmt.Errorf("%s: %w", file.Path, err)
	}
	saved.Files = []shard.File{file}
	return saved, nil
}

func (w *Writer) flatLink(held *tensors, buffers []buffer) *pickle.Dict {
	link := dict("buckets_coalesced", true)
	for i, b := range buffers {
		vectors := dict()
		for _, state := range model.OptimizerStates() {
			var parts []shard.Expr
			for _, bucket := range b.buckets {
				parts = append(parts, bucket.vectors(state)...)
			}
			vectors.Add(stateKey(state), held.add(fmt.Sprintf("%s of buffer %d", stateKey(state), i), shard.Concat(0, parts...)))
		}
		vectors.Add("numel_unpadded", grid.Sum(b.lengths()))
		link.Add(i, dict(w.dtypes(b), vectors))
	}
	return link
}

func (w *Writer) plainLink(held *tensors, link int, chunks [][]parameter) (*pickle.Dict, error) {
	moments, groups, masters, ownMasters := dict(), list(), list(), list()
	for _, g := range w.groupsOf(link, w.expertBiases) {
		numbers, ofGroup := list(), list()
		for _, p := range w.members(g, chunks) {
			add := func(state model.State) any { return held.add(state.Of(p.Name), state.Expr(p.Expr)) }
			entry := dict("exp_avg", add(model.ExpAvg), "exp_avg_sq", add(model.ExpAvgSq))
			if w.countsByParameter() {
				entry.Add("step", float64(w.step))
			}
			numbers.Items = append(numbers.Items, len(moments.Entries))
			moments.Add(len(moments.Entries), entry)
			if p.DType == tensor.F32 {
				ownMasters.Items = append(ownMasters.Items, add(model.Master))
			} else {
				ofGroup.Items = append(ofGroup.Items, add(model.Master))
			}
		}
		saved := w.pickled(g, link)
		saved.Add("params", numbers)
		groups.Items, masters.Items = append(groups.Items, saved), append(masters.Items, ofGroup)
	}
	if all := len(slices.Concat(chunks...)); len(moments.Entries) != all {
		return nil, fmt.Errorf("only %d of a rank's %d parameters belong to one of the run's groups; use --optimizer-form %s", len(moments.Entries), all, Distributed)
	}
	saved := w.wrap(dict("state", moments, "param_groups", groups))
	saved.Add(mastersKey, masters)
	if len(ownMasters.Items) > 0 {
		// Megatron ignores this key, since a float32 weight is its own master. It keeps the rule that all state is written.
		saved.Add("fp32_from_fp32_params", ownMasters)
	}
	return saved, nil
}

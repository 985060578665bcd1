package nanotron

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// placeTraining lays out the optimizer's and the scheduler's files. s is the output's settings.
func placeTraining(target layouts.Target, s *settings, pl placement, values shard.Values, out *layouts.Output) error {
	t, ok := target.Training.Native.(*trainer)
	if !ok {
		return errors.New("nanotron takes only the training state of a nanotron run")
	}
	if source := target.Source.Native.(*settings); source.version != s.version {
		return fmt.Errorf("--nanotron-version %s: the training state is of format %s, and stays in it", s.version.number, source.version.number)
	}
	grid := out.Grid
	if grid.DP = cmp.Or(target.Grid.DP, target.Source.Grid.DP, s.dataRanks()); t.zero {
		out.Grid.DP = grid.DP
	}
	stages := pl.byStage(grid.PP)
	for stage, parameters := range stages {
		if len(parameters) == 0 {
			return fmt.Errorf("--pp %d leaves stage %d without parameters, and nanotron cannot build an optimizer for it", grid.PP, stage)
		}
		slices.SortStableFunc(parameters, func(a, b parameter) int {
			return cmp.Or(cmp.Compare(a.ppBlock, b.ppBlock), cmp.Compare(t.parameters[a.name].index, t.parameters[b.name].index))
		})
	}
	scheduled := map[string]bool{}
	for at := range optimizerRanks(grid, t.zero) {
		file, groups, err := t.rankFile(at, stages[at.pp.index], values)
		if err != nil {
			return err
		}
		out.Files = append(out.Files, file)
		if path := t.schedulerFile(at); !scheduled[path] {
			image, err := torchzip.Image(t.schedulerOf(groups), nil)
			if err != nil {
				return fmt.Errorf("%s: %w", path, err)
			}
			scheduled[path], out.Files = true, append(out.Files, shard.File{Path: path, Image: image})
		}
	}
	config, err := formatJSON(t.config(grid, stages[0]))
	out.Files = append(out.Files, shard.TextFile(optimizerConfig, config))
	return err
}

// rankFile lays out a rank's optimizer, and returns its groups too.
func (t *trainer) rankFile(at optimizerRank, parameters []parameter, values shard.Values) (shard.File, []any, error) {
	var placements []shard.Placement
	place := func(name string, e shard.Expr, dtype tensor.DType) torchzip.Tensor {
		placements = append(placements, shard.Placement{Name: name, Expr: e, DType: dtype})
		return torchzip.Tensor(len(placements) - 1)
	}
	var groups []any
	var members *pickle.List
	states, names, masters := &pickle.Dict{}, &pickle.Dict{}, &pickle.Dict{}
	for _, p := range parameters {
		recorded := t.parameters[p.name]
		if members == nil || !t.oneGroup {
			group := recorded.group.Clone()
			members = &pickle.List{}
			group.Set("params", members)
			groups = append(groups, group)
		}
		e := at.held(p)
		if e.Err() == nil && e.Shape().Elements() == 0 {
			continue // The group stays, empty.
		}
		index, state := len(names.Entries), &pickle.Dict{}
		step := tensor.BlockOf(binary.LittleEndian.AppendUint32(nil, math.Float32bits(recorded.step)), tensor.F32, tensor.Shape{})
		state.Add("step", place(p.name+" step", shard.Literal(step), 0))
		for _, kind := range t.states() {
			// A slice of padding alone has no type of its own.
			dtype, err := values.DType(kind.Expr(p.expr()))
			if err != nil {
				return shard.File{}, nil, err
			}
			if placed := place(kind.Of(p.name), kind.Expr(e), dtype); kind == model.Master {
				masters.Add(p.name, placed)
			} else {
				state.Add(string(kind), placed)
			}
		}
		states.Add(index, state)
		names.Add(index, p.name)
		members.Items = append(members.Items, index)
	}
	root := &pickle.Dict{Entries: []pickle.Entry{{Key: "state", Value: states}, {Key: "param_groups", Value: groups}, {Key: "names", Value: names}}}
	if t.masters {
		root.Add(mastersKey, masters)
	}
	file, err := values.File(at.file(optimizerDir), placements, func(infos []tensor.Info) (formats.Image, error) { return torchzip.Image(root, infos) })
	return file, groups, err
}

// schedulerOf returns the scheduler of a rank that has these groups.
func (t *trainer) schedulerOf(groups []any) *pickle.Dict {
	scheduler := t.scheduler.Clone()
	for key, groupKey := range schedulerLists {
		own := listAt(scheduler, key)
		if len(own) == 0 {
			continue
		}
		items := slices.Repeat(own[:1], len(groups))
		for g := 0; groupKey != "" && g < len(groups); g++ {
			items[g], _ = pickle.Get[any](groups[g], groupKey)
		}
		scheduler.Set(key, items)
	}
	return scheduler
}

// config returns optimizer_config.json, which has the first rank's view and spells numbers as strings.
func (t *trainer) config(grid layouts.Grid, parameters []parameter) document {
	configs := document{}
	if t.zero {
		offsets, shapes := document{}, document{}
		for _, p := range parameters {
			at := optimizerRank{pp: rank{0, grid.PP}, tp: rank{0, grid.TP}, ep: rank{0, grid.EP}}
			ranges, start := document{}, 0
			for at.dp.of = grid.DP; at.dp.index < grid.DP; at.dp.index++ {
				if size := at.held(p).Shape().Elements(); size > 0 {
					ranges[strconv.Itoa(at.dp.index)], start = spelt(start, start+size), start+size
				}
			}
			offsets[p.name], shapes[p.name] = ranges, spelt(at.local(p).Shape()...)
		}
		configs = document{"param_name_to_dp_rank_offsets": offsets, "orig_param_shapes": shapes}
	}
	sizes := spelt(grid.TP, grid.DP, grid.PP, grid.EP)
	return document{
		"type": t.class, "configs": configs,
		"parallelism": document{"tp_size": sizes[0], "dp_size": sizes[1], "pp_size": sizes[2], "expert_parallel_size": sizes[3]},
	}
}

func spelt(numbers ...int) (words []any) {
	for _, n := range numbers {
		words = append(words, strconv.Itoa(n))
	}
	return words
}

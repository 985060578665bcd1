package nanotron

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// offerOptimizer tells from the files' names whether there is training state, and in what form.
func offerOptimizer(dir layouts.Dir, s *settings, pl placement, inv *inventory) *layouts.Optimizer {
	files, dp := inv.optimizerFiles()
	if len(files) == 0 {
		return nil
	}
	offer := &layouts.Optimizer{Name: "adam", Form: "plain", Covers: []string{schedulerRule}}
	if name, _ := section(section(s.run, "optimizer"), "optimizer_factory")["name"].(string); name != "" && !strings.EqualFold(name, "adamW") {
		offer.Name = name
	}
	if inv.grid.DP = dp; dp > 0 {
		offer.Form = "ZeRO-1"
	}
	offer.Read = func(ctx context.Context) (*model.Training, error) {
		if offer.Name != "adam" {
			return nil, fmt.Errorf("the optimizer is %s, and only AdamW is understood", offer.Name)
		}
		r := optimizerReader{dir: dir, trainer: &trainer{zero: dp > 0, parameters: map[string]*trained{}}}
		return r.read(ctx, s, pl, inv.grid, files)
	}
	return offer
}

type optimizerReader struct {
	*trainer
	dir    layouts.Dir
	binder shard.Binder
}

func (r *optimizerReader) read(ctx context.Context, s *settings, pl placement, grid layouts.Grid, files []string) (*model.Training, error) {
	config, _, err := readDocument(r.dir, optimizerConfig)
	if err != nil {
		return nil, err
	} else if r.class, _ = config["type"].(string); r.class == "" {
		return nil, fmt.Errorf("%s is missing, or names no type", r.dir.Path(optimizerConfig))
	}
	known, stages := map[string]bool{optimizerConfig: true}, pl.byStage(grid.PP)
	for at := range optimizerRanks(grid, r.zero) {
		name := at.file(optimizerDir)
		root, err := r.load(name)
		if err = cmp.Or(ctx.Err(), err); err != nil {
			return nil, err
		}
		if known[name] = true; r.scheduler == nil {
			err = r.readFirst(at, root)
		}
		if err == nil {
			err = r.readRank(at, root, stages[at.pp.index])
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", r.dir.Path(name), err)
		}
	}
	if i := slices.IndexFunc(files, func(name string) bool { return !known[name] }); i >= 0 {
		return nil, fmt.Errorf("%s is no part of a save on the grid %v; give each save a directory of its own", r.dir.Path(files[i]), grid)
	}
	values, err := r.binder.Values()
	if err != nil {
		return nil, err
	}
	return &model.Training{Values: values, Padding: padding.TakeStates(values), Counters: r.counters(s), Native: r.trainer}, nil
}

func (r *optimizerReader) load(name string) (*pickle.Dict, error) {
	if !r.dir.Has(name) {
		return nil, fmt.Errorf("%s is missing", r.dir.Path(name))
	}
	file, err := r.dir.Open(name)
	if err != nil {
		return nil, err
	}
	value, err := torchzip.Read(file)
	if err != nil {
		return nil, err
	}
	root, ok := pickle.AsDict(value)
	if !ok {
		return nil, fmt.Errorf("%s holds no dict", file.Name())
	}
	return root, nil
}

// readFirst takes from the first rank what holds for all, and reads its scheduler.
func (r *optimizerReader) readFirst(at optimizerRank, root *pickle.Dict) (err error) {
	groups := listAt(root, "param_groups")
	_, r.masters = root.Get(mastersKey)
	r.oneGroup = len(groups) == 1 && len(listAt(groups[0], "params")) > 1
	i := slices.IndexFunc(schedulerFiles, func(file func(optimizerRank) string) bool { return r.dir.Has(file(at)) })
	r.schedulerFile = schedulerFiles[max(i, 0)]
	if r.scheduler, err = r.load(r.schedulerFile(at)); err != nil {
		return err
	}
	// The scheduler's lists are written anew from the groups, so they must say what the groups say.
	for _, entry := range r.scheduler.Entries {
		key, _ := entry.Key.(string)
		items, isList := pickle.AsSlice(entry.Value)
		switch groupKey, known := schedulerLists[key]; {
		case !isList && plain(entry.Value):
		case !known || len(items) != len(groups):
			return fmt.Errorf("its scheduler's %s is not understood", key)
		case groupKey != "":
			for g, item := range items {
				if rate, _ := pickle.Get[float64](groups[g], groupKey); item != any(rate) {
					return fmt.Errorf("group %d has %s %v, which is not in its scheduler's %s", g, groupKey, rate, key)
				}
			}
		}
	}
	return nil
}

// schedulerLists have an item for each group, which repeats this key of the group.
var schedulerLists = map[string]string{"base_lrs": "initial_lr", "_last_lr": "lr", "lr_lambdas": ""}

func listAt(dict any, key string) []any {
	value, _ := pickle.Get[any](dict, key)
	items, _ := pickle.AsSlice(value)
	return items
}

// plain reports whether a value is None, a number, a string or a short list of numbers.
func plain(value any) bool {
	switch value.(type) {
	case nil, bool, int, float64, string:
		return true
	}
	items, ok := pickle.AsSlice(value)
	return ok && len(items) <= 8 && !slices.ContainsFunc(items, func(item any) bool { _, ok := pickle.AsFloat(item); return !ok })
}

// byIndex returns the entries of a dict whose keys are numbers.
func byIndex(root *pickle.Dict, key string) map[int]any {
	entries := map[int]any{}
	value, _ := root.Get(key)
	if dict, ok := pickle.AsDict(value); ok {
		for _, entry := range dict.Entries {
			if index, ok := entry.Key.(int); ok {
				entries[index] = entry.Value
			}
		}
	}
	return entries
}

func (r *optimizerReader) readRank(at optimizerRank, root *pickle.Dict, parameters []parameter) error {
	for _, entry := range root.Entries {
		if key, _ := entry.Key.(string); key != "state" && key != "param_groups" && key != "names" && (key != mastersKey || !r.masters) {
			return fmt.Errorf("its entry %q is not understood", key)
		}
	}
	groups, err := r.groupsByIndex(listAt(root, "param_groups"), len(parameters))
	if err != nil {
		return err
	}
	tensors, states := map[string]*shard.Stored{}, byIndex(root, "state")
	for index, value := range byIndex(root, "names") {
		name, _ := value.(string)
		state, _ := pickle.AsDict(states[index])
		if state == nil || len(state.Entries) != 3 || groups[index] == nil {
			return fmt.Errorf("%s: want a group, and a state of just step, exp_avg and exp_avg_sq", name)
		}
		for _, kind := range r.states() {
			view, ok := pickle.Get[tensor.View](state, string(kind))
			if kind == model.Master {
				view, ok = pickle.Get[tensor.View](root, mastersKey, name)
			}
			if view.Name = kind.Of(name); ok && view.DType.IsFloat() {
				tensors[view.Name] = shard.StoredView(view)
			}
		}
		switch step, err := readStep(state); {
		case err != nil:
			return fmt.Errorf("%s: %w", name, err)
		case r.parameters[name] == nil:
			r.parameters[name] = &trained{index, step, groups[index]}
		case r.parameters[name].step != step:
			return fmt.Errorf("%s is at step %v, but at %v on another rank; all ranks must come from one save", name, step, r.parameters[name].step)
		}
	}
	var placements []shard.Placement
	for _, p := range parameters {
		if e := at.held(p); e.Err() != nil || e.Shape().Elements() > 0 {
			for _, kind := range r.states() {
				placements = append(placements, shard.Placement{Name: kind.Of(p.name), Expr: kind.Expr(e)})
			}
		}
	}
	return r.binder.Bind("state", tensors, placements)
}

func (r *optimizerReader) groupsByIndex(groups []any, parameters int) (map[int]*pickle.Dict, error) {
	if r.oneGroup && len(groups) != 1 || !r.oneGroup && len(groups) != parameters {
		return nil, fmt.Errorf("%d groups for the stage's %d parameters; want one for all, or one for each", len(groups), parameters)
	}
	found := map[int]*pickle.Dict{}
	for _, value := range groups {
		group, _ := pickle.AsDict(value)
		members, _ := group.Get("params")
		indices, ok := pickle.AsInts(members)
		if !ok {
			return nil, errors.New("a group lists no params")
		}
		for _, entry := range group.Entries {
			if key, ok := entry.Key.(string); !ok || key != "params" && !plain(entry.Value) {
				return nil, fmt.Errorf("a group's %q is no plain number", key)
			}
		}
		for _, index := range indices {
			found[index] = group
		}
	}
	return found, nil
}

func readStep(state *pickle.Dict) (float32, error) {
	view, ok := pickle.Get[tensor.View](state, "step")
	if !ok || view.DType != tensor.F32 || view.Shape.Elements() != 1 {
		return 0, errors.New("its step is no float32 scalar")
	}
	block, err := shard.Load(shard.StoredView(view), tensor.F32)
	if err != nil {
		return 0, err
	}
	return kernels.Floats(block)[0], nil
}

// counters gives the embedding's step and group, and those of other parameters where they differ.
func (t *trainer) counters(s *settings) map[string]string {
	counters := map[string]string{"iteration": strconv.Itoa(s.step())}
	if samples, ok := wholeNumber(section(s.metadata, "metas")["consumed_train_samples"]); ok {
		counters["consumed_train_samples"] = strconv.Itoa(samples)
	}
	if epoch, ok := pickle.Get[int](t.scheduler, "last_epoch"); ok {
		counters["scheduler last_epoch"] = strconv.Itoa(epoch)
	}
	usual := t.parameters["model."+embeddingName].settings()
	maps.Copy(counters, usual)
	for name, p := range t.parameters {
		for key, value := range p.settings() {
			if value != usual[key] {
				counters[key+" of "+name] = value
			}
		}
	}
	return counters
}

func (p *trained) settings() map[string]string {
	settings := map[string]string{"step": strconv.FormatFloat(float64(p.step), 'f', -1, 32)}
	for _, entry := range p.group.Entries {
		if items, ok := pickle.AsSlice(entry.Value); ok {
			entry.Value = items
		}
		if entry.Key != "params" {
			settings[fmt.Sprint("group ", entry.Key)] = fmt.Sprint(entry.Value)
		}
	}
	return settings
}

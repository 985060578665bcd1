package optim

import (
	"context"
	"errors"
	"fmt"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Source is a checkpoint whose weights have been read.
type Source struct {
	Model
	Dir   layouts.Dir
	Saved *disk.Saved
	Dist  bool
	// Args are the run's. They hold a fault if its state cannot be read.
	Args *args.Args
}

// FormOf returns the form of a checkpoint's state, or "" if it has none.
func FormOf(saved *disk.Saved, dist bool) string {
	chain := get(saved.Common, "optimizer")
	if chain == nil && len(saved.OptimizerTensors) == 0 {
		return ""
	}
	var first any
	if links := linksOf(chain); len(links) > 0 {
		first = links[0]
	}
	if !dist {
		return cond.Pick(get(adamOf(first), "state") == nil, Distributed, Plain)
	}
	recorded, isDistributed := get(first, "param_state_sharding_type").(string)
	for form, name := range shardingTypes {
		if name == recorded {
			return form
		}
	}
	return cond.Pick(isDistributed, fmt.Sprintf("%.40q", recorded), Plain)
}

// Name returns the run's kind of optimizer.
func Name(a *args.Args) string {
	name, _ := a.Values["optimizer"].(string)
	return cond.Pick(name == "", "adam", name)
}

type reader struct {
	*Source
	run    *Run
	binder shard.Binder
}

// Read reads the headers of the state, and proves that each trained parameter has all of its own.
func (s Source) Read(ctx context.Context) (*model.Training, error) {
	r := &reader{Source: &s, run: &Run{form: FormOf(s.Saved, s.Dist), iteration: s.Saved.Iteration}}
	if r.readSettings(); s.Args.Err != nil {
		return nil, s.Args.Err
	}
	r.findUntrained()
	var err error
	switch form := r.run.form; {
	case !s.Dist:
		err = r.readTorch(ctx)
	case form == Buckets || form == gathered:
		err = r.readRankBuffers()
	case form == Named || form == flattened || form == Plain:
		err = r.readNamed()
	default:
		err = fmt.Errorf("%s: the optimizer's sharding type is %s, which moeckpt does not read", s.Dir.Path("."), form)
	}
	if err != nil {
		return nil, err
	}
	if r.run.step == 0 {
		return nil, fmt.Errorf("%s: the optimizer records no step, so it has made no update or has lost its count", s.Dir.Path("."))
	}
	values, err := r.values()
	if err != nil {
		return nil, fmt.Errorf("%s: optimizer state: %w", s.Dir.Path("."), err)
	}
	return &model.Training{Values: values, Padding: padding.TakeStates(values), Counters: r.run.counters(), Native: r.run}, nil
}

// readSettings refuses the runs whose state is not three float32 tensors of each parameter. Faults gather in the args.
func (r *reader) readSettings() {
	a, run := r.Args, r.run
	switch {
	case Name(a) != "adam":
		a.Failf("the optimizer is %.40q, and moeckpt carries only the state of adam", Name(a))
	case a.On("fp8_param_gather") || a.On("fp4_param_gather"):
		a.Failf("fp8_param_gather or fp4_param_gather is set, and moeckpt does not carry the state of FP8 or FP4 buffers")
	case a.On("use_precision_aware_optimizer") && !a.On("optimizer_cpu_offload"):
		a.Failf("use_precision_aware_optimizer is set, which saves int16 remainders or narrower floats for the master weights, and moeckpt does not carry those")
	case a.On("overlap_param_gather_with_optimizer_step") && run.form == Distributed:
		a.Failf("overlap_param_gather_with_optimizer_step is set, which gives the optimizer a link that moeckpt does not read")
	case run.iteration < 1:
		a.Failf("the optimizer's state is of no iteration")
	}
	for _, key := range SampleCounters {
		a.Size(key, 0, 1<<60)
	}
	run.args = a.Plain()
	run.scheduler = args.New("", get(r.Saved.Common, "opt_param_scheduler")).Plain()
	run.flops, _ = pickle.AsFloat(cond.Pick(get(r.Saved.Common, FlopsKey) == nil, a.Values[FlopsKey], get(r.Saved.Common, FlopsKey)))
	if a.On("overlap_grad_reduce") {
		ranks := a.Size("data_parallel_size", 1, args.MaxSize) * a.Size("context_parallel_size", 1, 1<<12)
		run.bucketing = bucketing{a.Size("ddp_bucket_size", defaultBucketSize(ranks), args.MaxLength), a.Size("ddp_num_buckets", 0, args.MaxSize)}
	}
}

// addLink takes in what a link holds besides its tensors.
func (r *reader) addLink(where string, link any) error {
	err := errors.Join(r.run.addGroups(get(adamOf(link), "param_groups")), r.run.addScaler(get(link, "grad_scaler")),
		r.run.addStep(get(adamOf(link), "state", "common_step")))
	if err != nil {
		return fmt.Errorf("%s: %w", where, err)
	}
	return nil
}

// bind says that chunks hold one state of what e places.
func (r *reader) bind(where, name string, state model.State, e shard.Expr, shape tensor.Shape, chunks []shard.Chunk) error {
	name += " " + string(state)
	stored, err := shard.NewStored(shape, chunks)
	if err != nil {
		return fmt.Errorf("%s: %s: %w", where, name, err)
	}
	if stored.DType() != tensor.F32 {
		return fmt.Errorf("%s: %s is %v; moeckpt carries F32 state, and not that of the precision-aware optimizer", where, name, stored.DType())
	}
	return r.binder.Bind(where, map[string]*shard.Stored{name: stored}, []shard.Placement{{Name: name, Expr: state.Expr(e)}})
}

// values returns what was bound. The plain optimizer keeps no master of a float32 weight, which is its own.
func (r *reader) values() (shard.Values, error) {
	values, err := r.binder.Values()
	if err != nil {
		return nil, err
	}
	names := []string{model.PaddingName(model.Embedding), model.PaddingName(model.Head)}
	for p := range r.Spec.Params() {
		if p.Role.Trained() {
			names = append(names, p.String())
		}
	}
	for _, name := range names {
		weight := r.Weights[name]
		if weight == nil || r.noteFrozen(name, values) {
			continue
		}
		if master := model.Master.Of(name); values[master] == nil && weight.DType() == tensor.F32 {
			values[master] = weight
		}
		for _, state := range model.OptimizerStates() {
			if values[state.Of(name)] == nil {
				return nil, fmt.Errorf("%s has no %s; %s", name, state, frozenNote)
			}
		}
	}
	if len(values) == 0 {
		return nil, errors.New("no parameter has any")
	}
	return values, nil
}

package optim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Run is all of a run's state that is no tensor of a parameter. It does not depend on the grid.
type Run struct {
	// form is the one that it was read from.
	form      string
	iteration int
	// step counts Adam's updates. Skipped ones leave it below the iteration.
	step   int
	flops  float64
	groups []group
	// frozen names the parameters that have no state.
	frozen map[string]bool
	// scaler is that of an fp16 run's loss.
	args, scheduler, scaler map[string]any
	bucketing               bucketing
}

// SampleCounters are the args from which Megatron resumes its place in the data.
var SampleCounters = []string{"consumed_train_samples", "consumed_valid_samples", "skipped_train_samples"}

// FlopsKey is the top-level entry that counts the work done.
const FlopsKey = "num_floating_point_operations_so_far"

// RunOf returns the record of a state. One that no run made gets Megatron's defaults, at a constant rate.
func RunOf(t *model.Training) *Run {
	if r, ok := t.Native.(*Run); ok {
		return r
	}
	counter := func(name string) int {
		n, _ := strconv.Atoi(t.Counters[name]) // what is missing is 0
		return n
	}
	const rate, iterations = 1e-4, 1_000_000
	r := &Run{iteration: max(counter("iteration"), 1), step: counter("step")}
	samples := counter("consumed_train_samples")
	batch := max(samples/r.iteration, 1)
	r.args = map[string]any{
		"consumed_train_samples": samples, "global_batch_size": batch, "train_iters": iterations, "lr": rate, "lr_decay_style": "constant",
	}
	r.scheduler = map[string]any{
		"max_lr": rate, "min_lr": 0.0, "lr_warmup_steps": 0, "lr_decay_steps": iterations * batch, "lr_decay_style": "constant", "num_steps": samples,
	}
	for _, decay := range []float64{1, 0} {
		r.groups = append(r.groups, group{
			"wd_mult": decay, "lr_mult": 1.0, "is_decoupled_lr": false, "max_lr": rate, "min_lr": 0.0,
			"betas": pickle.Tuple{0.9, 0.999}, "eps": 1e-8, "bias_correction": true,
		})
	}
	return r
}

// Iteration returns the number of the checkpoint.
func (r *Run) Iteration() int { return r.iteration }

// Count returns one of the SampleCounters.
func (r *Run) Count(key string) int {
	n, _ := r.args[key].(int)
	return n
}

// Flops returns the count of the work done.
func (r *Run) Flops() float64 { return r.flops }

// addStep keeps the greatest count, since a group that is empty on a rank stops counting there.
func (r *Run) addStep(value any) error {
	if value == nil {
		return nil
	}
	step, err := Scalar(value)
	if err != nil || step < 0 || step > args.MaxLength || step != math.Trunc(step) {
		return fmt.Errorf("the optimizer's step is %s; want a whole number", args.Show(value))
	}
	r.step = max(r.step, int(step))
	return nil
}

// addScaler takes in a link's loss scaler, if it has one. All links scale alike.
func (r *Run) addScaler(saved any) error {
	if get(saved, "scale") == nil || r.scaler != nil {
		return nil
	}
	scale, err := Scalar(get(saved, "scale"))
	if err != nil {
		return fmt.Errorf("the loss scale: %w", err)
	}
	r.scaler = args.Merged(args.New("", saved).Plain(), map[string]any{"scale": scale})
	return nil
}

// floatTensor makes a small tensor that needs no storage, and that torch's weights_only loader allows.
var floatTensor = pickle.Global{Module: "torch", Name: "FloatTensor"}

// pickledScaler returns the loss scaler as a link saves it. One with a constant scale saves nothing.
func (r *Run) pickledScaler() *pickle.Dict {
	saved := sortedDict(r.scaler)
	if scale, ok := saved.Get("scale"); ok {
		saved.Set("scale", &pickle.Object{Class: floatTensor, Args: pickle.Tuple{list(scale)}})
	}
	return saved
}

// Scalar returns a number, or the value of a tensor with one element.
func Scalar(value any) (float64, error) {
	if made, _ := value.(*pickle.Object); made != nil && made.Class == floatTensor && len(made.Args) == 1 && len(items(made.Args[0])) == 1 {
		value = items(made.Args[0])[0]
	}
	if number, ok := pickle.AsFloat(value); ok {
		return number, nil
	}
	view, ok := value.(tensor.View)
	if !ok || view.Shape.Elements() != 1 {
		return 0, errors.New("it is not a number")
	}
	block, err := shard.Load(shard.StoredView(view), view.DType)
	if err != nil {
		return 0, err
	}
	switch view.DType {
	case tensor.F32:
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(block.Data))), nil
	case tensor.F64:
		return math.Float64frombits(binary.LittleEndian.Uint64(block.Data)), nil
	case tensor.I32:
		return float64(int32(binary.LittleEndian.Uint32(block.Data))), nil
	case tensor.I64:
		return float64(int64(binary.LittleEndian.Uint64(block.Data))), nil
	default:
		return 0, fmt.Errorf("it is %v; want F32, F64, I32 or I64", view.DType)
	}
}

// counters spells the record out for model.Training.
func (r *Run) counters() map[string]string {
	counters := map[string]string{"iteration": spell(r.iteration), "step": spell(r.step)}
	for _, key := range SampleCounters {
		counters[key] = spell(r.Count(key))
	}
	for key, value := range r.scheduler {
		counters["scheduler "+key] = spell(value)
	}
	for key, value := range r.scaler {
		counters["loss "+key] = spell(value)
	}
	for _, g := range r.groups {
		name := "group wd_mult=" + spell(g["wd_mult"])
		if r.hasCustomGroups() || r.classOf(g).decoupled {
			name = "group " + g.identity()
		}
		for key, text := range g.spelled() {
			counters[name+" "+key] = text
		}
	}
	return counters
}

// spell writes a plain value so that equal ones read alike, whether Python had an int or a float, a list or a tuple.
func spell(value any) string {
	if all, isList := pickle.AsSlice(value); isList {
		words := make([]string, len(all))
		for i, item := range all {
			words[i] = spell(item)
		}
		return strings.Join(words, " ")
	}
	switch v := value.(type) {
	case float64:
		if v == math.Trunc(v) && math.Abs(v) < 1<<53 {
			return strconv.FormatFloat(v, 'f', -1, 64)
		}
	case *pickle.Dict:
		var pairs pickle.Tuple
		for _, entry := range v.Entries {
			pairs = append(pairs, entry.Key, entry.Value)
		}
		return spell(pairs)
	}
	return fmt.Sprint(value)
}

func sortedDict(values map[string]any) *pickle.Dict {
	d := &pickle.Dict{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		d.Add(key, values[key])
	}
	return d
}

package optim

import (
	"fmt"
	"math"
	"strconv"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/model"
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
	// args, scheduler and scaler are Megatron's args, its opt_param_scheduler and an fp16 run's grad_scaler.
	args, scheduler, scaler map[string]any
	bucketing               bucketing
}

// SampleCounters are the args from which Megatron resumes its place in the data.
var SampleCounters = []string{"consumed_train_samples", "consumed_valid_samples", "skipped_train_samples"}

// FlopsKey is the top-level entry that counts the work done.
const FlopsKey = "num_floating_point_operations_so_far"

// RunOf returns the run that saved a state. A synthetic state gets Megatron's defaults, at a constant rate.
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

// pickledScaler returns the loss scaler as a link saves it. One with a constant scale saves nothing.
func (r *Run) pickledScaler() *pickle.Dict {
	saved := sortedDict(r.scaler)
	if scale, ok := saved.Get("scale"); ok {
		saved.Set("scale", &pickle.Object{Class: floatTensor, Args: pickle.Tuple{list(scale)}})
	}
	return saved
}

// counters returns the run as text, by name, for model.Training.
func (r *Run) counters() map[string]string {
	counters := map[string]string{"iteration": asText(r.iteration), "step": asText(r.step)}
	for _, key := range SampleCounters {
		counters[key] = asText(r.Count(key))
	}
	for key, value := range r.scheduler {
		counters["scheduler "+key] = asText(value)
	}
	for key, value := range r.scaler {
		counters["loss "+key] = asText(value)
	}
	for _, g := range r.groups {
		name := "group wd_mult=" + asText(g["wd_mult"])
		if r.hasCustomGroups() || r.classOf(g).decoupled {
			name = "group " + g.identity()
		}
		for key, text := range g.resumedSettings() {
			counters[name+" "+key] = text
		}
	}
	return counters
}

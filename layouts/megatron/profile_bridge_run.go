package megatron

import (
	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/optim"
)

// bridgeRunNames maps the keys of Megatron's args to the names that Bridge's ddp section has for them.
var bridgeRunNames = map[string]string{
	"ddp_bucket_size": "bucket_size", "ddp_num_buckets": "num_buckets", "accumulate_allreduce_grads_in_fp32": "grad_reduce_in_fp32",
}

// bridgeRunArgs adds to the model's settings those of the run, and its counters, which Bridge saves apart.
func bridgeRunArgs(dir layouts.Dir, ofModel *args.Args) *args.Args {
	a := &args.Args{File: ofModel.File, Values: args.Merged(ofModel.Values)}
	var sections struct{ Train, Scheduler, Optimizer, DDP, RNG map[string]any }
	text, err := dir.ReadFile(bridgeFile)
	if err == nil {
		err = yaml.Unmarshal(text, &sections)
	}
	if a.Err = err; err != nil {
		return a
	}
	for key, value := range args.Merged(sections.Train, sections.Scheduler, sections.Optimizer, sections.DDP, sections.RNG) {
		if plain, ok := args.FromPlain(value); ok {
			a.Values[key] = plain
		}
	}
	for key, name := range bridgeRunNames {
		a.Values[key] = a.Values[name]
	}
	_, counters, err := disk.ReadTorchFile(dir, "train_state.pt")
	if a.Err = err; err != nil {
		return a
	}
	count := func(name string) float64 {
		value, _ := pickle.Get[any](counters, name)
		number, err := optim.Scalar(value)
		if err != nil {
			a.Failf("%s in train_state.pt: %v", name, err)
		}
		return number
	}
	for _, key := range optim.SampleCounters {
		a.Values[key] = int(count(key))
	}
	a.Values[optim.FlopsKey] = count("floating_point_operations_so_far")
	return a
}

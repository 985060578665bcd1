// Package optim owns the state of Megatron's Adam, in every form in which it is saved.
//
// The optimizer is a chain of one or two links; the second has the routed experts. Each link has
// parameter groups, and three float32 states of each parameter. A state is placed by its weight's own
// expression, so this package knows no kind of block.
//
//	parameters.go  what each rank trains, and in which link
//	frozen.go      the parameters that a run does not train
//	buffers.go     the flat buffers of the distributed optimizer
//	run.go         the step, the counters, the scheduler and the loss scale
//	groups.go      the parameter groups
//	read*.go       from each form to a model.Training
//	write*.go      from that to each form, and to the flags that resume the run
package optim

import (
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/model"
)

// The forms of the state.
const (
	// Named is torch_dist's fully_reshardable: global tensors, under the weights' keys.
	Named = "named"
	// Buckets is torch_dist's dp_reshardable: each rank's flat buffers, bucket by bucket.
	Buckets = "buckets"
	// Distributed is distrib_optim.pt, in torch: each rank's flat buffers, whole.
	Distributed = "distributed"
	// Plain is that of a run without the distributed optimizer: numbered tensors in torch, named ones in torch_dist.
	Plain = "plain"

	// These two are only read. Releases up to 0.14 save them in torch_dist.
	flattened = "flattened" // as Named, but each rank's block of a tensor is a vector
	gathered  = "gathered"  // the contents of each distrib_optim.pt, as an object
)

// shardingTypes has Megatron's names for the distributed optimizer's forms in torch_dist.
var shardingTypes = map[string]string{
	Named: "fully_reshardable", Buckets: "dp_reshardable", flattened: "fully_sharded_model_space", gathered: "dp_zero_gather_scatter",
}

const (
	flatFile    = "distrib_optim.pt"
	namedPrefix = "optimizer.state."
	// plainMaster is the masters' name in the Plain and flattened forms.
	plainMaster = "fp32_param"
	mastersKey  = "fp32_from_fp16_params"
)

// stateKey returns the distributed optimizer's name for a state.
func stateKey(state model.State) string {
	if state == model.Master {
		return "param"
	}
	return string(state)
}

// dict makes a Python dict of alternating keys and values.
func dict(pairs ...any) *pickle.Dict {
	d := &pickle.Dict{}
	for i := 0; i+1 < len(pairs); i += 2 {
		d.Add(pairs[i], pairs[i+1])
	}
	return d
}

func list(items ...any) *pickle.List { return &pickle.List{Items: items} }

// get follows string keys through dicts, and returns nil where one is missing.
func get(value any, keys ...string) any {
	found, _ := pickle.Get[any](value, keys...)
	return found
}

// items returns those of a list or a tuple, and otherwise nil.
func items(value any) []any {
	all, _ := pickle.AsSlice(value)
	return all
}

// numbered returns the values of a dict's keys that are ints.
func numbered(value any) map[int]any {
	found := map[int]any{}
	if d, _ := pickle.AsDict(value); d != nil {
		for _, entry := range d.Entries {
			if n, ok := entry.Key.(int); ok {
				found[n] = entry.Value
			}
		}
	}
	return found
}

// linksOf takes a chain apart. It is a list in torch and a numbered dict in torch_dist, but a lone link is bare.
func linksOf(chain any) (links []any) {
	if all, isList := pickle.AsSlice(chain); isList {
		return all
	}
	byNumber := numbered(chain)
	if len(byNumber) == 0 {
		return []any{chain}
	}
	for n := range len(byNumber) {
		links = append(links, byNumber[n])
	}
	return links
}

// chainOf is the inverse of linksOf.
func chainOf(links []any, dist bool) any {
	switch {
	case len(links) == 1:
		return links[0]
	case !dist:
		return list(links...)
	}
	chain := &pickle.Dict{}
	for n, link := range links {
		chain.Add(n, link)
	}
	return chain
}

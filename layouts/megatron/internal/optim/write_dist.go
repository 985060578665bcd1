package optim

import (
	"fmt"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Dist adds the chain to the top-level dictionary of a torch_dist checkpoint, and returns the tensors
// and objects that go with it. global places the weights.
func (w *Writer) Dist(root *pickle.Dict, global []shard.Placement) (*disk.DistState, error) {
	metadata, links := dict("singleton_local_shards", false, "chained_optim_avoid_prefix", true), make([]any, w.links)
	for n := range links {
		adam, link := w.settings(n), dict()
		if w.Form == Plain && w.countsByParameter() {
			adam.Add("state", dict("common_step", float64(w.step)))
		}
		if w.Form != Buckets { // which has an object for each rank instead
			link = w.wrap(adam)
		}
		if w.Form != Plain {
			link.Add("param_state_sharding_type", shardingTypes[w.Form])
			metadata.Set("distrib_optim_sharding_type", shardingTypes[w.Form])
		}
		links[n] = link
	}
	root.Set("optimizer", chainOf(links, true))
	root.Set("content_metadata", metadata)

	state := &disk.DistState{}
	if w.Form == Buckets {
		return state, w.model.eachSavingRank(w.links, func(s share, link int, prefix string) error {
			w.addBuckets(state, prefix, link, w.buffers(s, link))
			return nil
		})
	}
	parameters, err := w.model.parameters(global)
	if err == nil {
		parameters, err = w.withoutFrozen(parameters)
	}
	for _, kind := range model.OptimizerStates() {
		for _, p := range parameters {
			info := tensor.Info{Name: p.Name, DType: tensor.F32, Shape: p.Expr.Shape()}
			state.Named = append(state.Named, disk.NamedState{Prefix: w.namedKey(kind), Tensor: shard.Tensor{Info: info, Expr: kind.Expr(p.Expr)}})
		}
	}
	return state, err
}

// addBuckets adds what one rank saves of one link.
func (w *Writer) addBuckets(state *disk.DistState, prefix string, link int, buffers []buffer) {
	lengths := list()
	for i, b := range buffers {
		dtypes, own := w.dtypes(b), list()
		for j, bucket := range b.buckets {
			own.Items = append(own.Items, bucket.length)
			for _, kind := range model.OptimizerStates() {
				key := fmt.Sprintf("%sgbuf_idx_%d.dtype_(%v, %v).bucket_idx_%d.%s", prefix, i, dtypes[0], dtypes[1], j, stateKey(kind))
				state.Vectors = append(state.Vectors, disk.Vector{Name: key, Parts: bucket.vectors(kind)})
			}
		}
		lengths.Items = append(lengths.Items, dict(dtypes, own))
	}
	objects := w.wrap(w.settings(link))
	objects.Add("per_bucket_numel_unpadded", lengths)
	objects.Add("per_bucket_numel", nil) // The padded lengths depend on DP. Megatron loads them, and never looks.
	for _, entry := range objects.Entries {
		state.Objects = append(state.Objects, dcp.Value{Name: fmt.Sprint(prefix, entry.Key, objectSuffix), Value: list(entry.Value)})
	}
}

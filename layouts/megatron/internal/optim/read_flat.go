package optim

import (
	"fmt"
	"regexp"
	"sort"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// dtypesInKey matches the part of a bucket's key that its gbuf_idx implies.
var dtypesInKey = regexp.MustCompile(`dtype_\([^)]*\)\.`)

// readRankBuffers reads the forms of torch_dist in which each rank saves its flat buffers under keys of its own.
func (r *reader) readRankBuffers() error {
	where, g := r.Dir.Path(dcp.MetadataName), r.Grid
	links, err := countLinks(where, get(r.Saved.Common, "optimizer"))
	if err != nil {
		return err
	}
	if err := r.checkGrid(); err != nil {
		return err
	}
	tensors, err := r.readTensors(func(key string) string { return dtypesInKey.ReplaceAllString(key, "") })
	if err != nil {
		return err
	}
	object := r.objects()
	err = r.eachSavingRank(links, func(s share, link int, prefix string) error {
		// The groups and the loss scale are read from each stage's first rank.
		if s.rank == (grid.Rank{}) {
			adam, err := object(prefix + "optimizer")
			if err != nil {
				return err
			}
			scaler, err := object(prefix + "grad_scaler")
			if err != nil {
				return err
			}
			if err := r.addLink(where+": "+prefix+"optimizer", dict("optimizer", adam, "grad_scaler", scaler)); err != nil {
				return err
			}
		}
		if r.run.form == Buckets {
			return r.readBuckets(fmt.Sprintf("%s: %s* of %v", where, prefix, g.Public()), prefix, tensors, s.ofLink(link, links))
		}
		saved, err := object(prefix + "param_state")
		if err != nil {
			return err
		}
		return r.readBuffers(where+": "+prefix+"param_state", saved, pack(s.ofLink(link, links), r.run.bucketing.bucketLimit(s)))
	})
	if err != nil {
		return err
	}
	return tensors.checkNoneLeft(where)
}

// checkGrid is needed in torch_dist, where nothing but the args says how the run held its weights.
func (r *reader) checkGrid() error {
	switch g := r.Grid; {
	case len(g.ChunkLayers) != g.PP*g.VPP:
		r.Args.Failf("the optimizer's buffers follow the pipeline, and the settings do not say how %v shared the layers", g.Public())
	case g.ETP*g.EP > grid.MaxRanks || g.StageSize() > grid.MaxRanks/g.PP:
		r.Args.Failf("the settings say %v, which is over %d ranks", g.Public(), grid.MaxRanks)
	}
	return r.Args.Err
}

// readBuckets needs no bucket size from the args, since each bucket is a tensor of its own.
func (r *reader) readBuckets(where, prefix string, tensors stateTensors, chunks [][]parameter) error {
	key := func(buffer, bucket int, state model.State) string {
		return fmt.Sprintf("%sgbuf_idx_%d.bucket_idx_%d.%s", prefix, buffer, bucket, stateKey(state))
	}
	stored := func(_, buffer, bucket int) int {
		if t, ok := tensors[key(buffer, bucket, model.ExpAvg)]; ok {
			return t.shape.Elements()
		}
		return 0
	}
	for i, buffer := range pack(chunks, stored) {
		for j, bucket := range buffer.buckets {
			for _, state := range model.OptimizerStates() {
				t, _ := tensors.take(key(i, j, state))
				if !t.shape.Equal(tensor.Shape{bucket.length}) {
					return fmt.Errorf("%s: %s of bucket %d of buffer %d has shape %v, but the parameters from %s on fill %d elements; %s",
						where, stateKey(state), j, i, t.shape, bucket.slots[0].Name, bucket.length, frozenNote)
				}
				if err := r.bindBucket(where, state, bucket, t.chunks, 0); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// readBuffers reads one link of a distrib_optim.pt, in which a buffer's buckets lie end to end.
func (r *reader) readBuffers(where string, saved any, buffers []buffer) error {
	stored := numbered(saved)
	if len(stored) != len(buffers) {
		return fmt.Errorf("%s: it has %d buffers, but the parameters fill %d; %s", where, len(stored), len(buffers), frozenNote)
	}
	for i, buffer := range buffers {
		var vectors any
		if byDTypes, _ := pickle.AsDict(stored[i]); byDTypes != nil && len(byDTypes.Entries) == 1 {
			vectors = byDTypes.Entries[0].Value
		}
		for _, state := range model.OptimizerStates() {
			view, _ := get(vectors, stateKey(state)).(tensor.View)
			view.Name = fmt.Sprintf("%s of buffer %d", stateKey(state), i)
			if length := grid.Sum(buffer.lengths()); !view.Shape.Equal(tensor.Shape{length}) {
				return fmt.Errorf("%s: %s has shape %v, but the parameters fill %d elements; %s", where, view.Name, view.Shape, length, frozenNote)
			}
			offset := 0
			for _, bucket := range buffer.buckets {
				if err := r.bindBucket(where, state, bucket, []shard.Chunk{{Box: tensor.Whole(view.Shape), View: view}}, offset); err != nil {
					return err
				}
				offset += bucket.length
			}
		}
	}
	return nil
}

// bindBucket binds each parameter apart, since the gaps between them need not be stored. The bucket
// begins at offset in a vector, whose chunks are in order.
func (r *reader) bindBucket(where string, state model.State, b bucket, vector []shard.Chunk, offset int) error {
	for _, s := range b.slots {
		box := tensor.Box{Start: []int{offset + s.start}, Size: tensor.Shape{s.elements()}}
		first := sort.Search(len(vector), func(i int) bool { return vector[i].Box.End(0) > box.Start[0] })
		var chunks []shard.Chunk
		for _, chunk := range vector[first:] {
			part, ok := chunk.Box.Intersect(box)
			if !ok {
				break
			}
			chunks = append(chunks, shard.Chunk{Box: part.Within(box), View: chunk.View.Slice(part.Within(chunk.Box))})
		}
		if err := r.bind(where, s.Name, state, shard.Flatten(s.Expr), box.Size, chunks); err != nil {
			return err
		}
	}
	return nil
}

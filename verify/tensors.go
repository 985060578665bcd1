package verify

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// compareBytes is the most that one goroutine compares at a go, so that a large tensor is shared out.
// Its buffers take less than that.
const compareBytes = 32 << 20

// comparison is one box of two values that should be equal.
type comparison struct {
	finding   Finding // where the values belong
	want, got shard.Value
	box       tensor.Box
	// original is set if got is a replica.
	original *tensor.View
	result   shard.Difference
}

func (r *run) checkTensors(ctx context.Context) error {
	var pairs, replicas []*comparison
	if r.b != nil {
		pairs = r.pairTensors()
	}
	for _, s := range r.subjects() {
		replicas = append(replicas, replicasOf(s.Model)...)
	}
	all := slices.Concat(pairs, replicas)
	bytes, err := r.compareAll(ctx, all, func(done, total int64) { r.Progress(CheckTensors, done, total) })
	if err != nil {
		return err
	}
	for _, c := range all {
		if c.result.Count > 0 {
			r.report.add(c.describe())
		}
	}
	if r.b != nil {
		if err := r.comparePadding(ctx); err != nil {
			return err
		}
	}
	totals := &TensorTotals{Compared: len(pairs), Replicas: len(replicas), Bytes: bytes, Different: len(r.report.Findings)}
	r.report.Tensors = totals
	summary := count(totals.Replicas, "replica") + " compared"
	if r.b != nil {
		summary = count(totals.Compared, "tensor") + " and " + summary
	}
	r.report.result(CheckTensors).Summary = fmt.Sprintf("%s, %d different", summary, totals.Different)
	return nil
}

// places lists a model's values in the order of its architecture, each as a Finding that lacks a message.
func places(m *model.Model) []Finding {
	var found []Finding
	rest := maps.Clone(m.Values)
	if m.Spec != nil {
		for param := range m.Spec.Params() {
			if name := param.String(); rest[name] != nil {
				found = append(found, placeOf(param))
				delete(rest, name)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(rest)) {
		found = append(found, Finding{Check: CheckTensors, Param: name})
	}
	return found
}

func placeOf(p model.Param) Finding {
	f := Finding{Check: CheckTensors, Param: p.String()}
	if p.Role != model.Embedding && p.Role != model.FinalNorm && p.Role != model.Head {
		f.Layer = new(p.Layer)
	}
	if p.Role.OfExpert() {
		f.Expert = new(p.Expert)
	}
	return f
}

// pairTensors returns the tensors to compare, and reports those that have no counterpart.
func (r *run) pairTensors() []*comparison {
	var pairs []*comparison
	for _, place := range places(r.want) {
		want, got := r.want.Values[place.Param], r.got.Values[place.Param]
		if got == nil {
			r.report.add(place.at(shard.Views(want)).saying("only in %s", r.a.Name))
			continue
		}
		shape, ok := r.commonShape(place.Param, want.Shape(), got.Shape())
		switch {
		case !ok:
			r.report.add(place.at(shard.Views(got)).saying("shape %v, want %v", got.Shape(), want.Shape()))
		case want.DType() != got.DType() && (!want.DType().IsFloat() || !got.DType().IsFloat()):
			r.report.add(place.at(shard.Views(got)).saying("dtype %v, want %v", got.DType(), want.DType()))
		default:
			pairs = append(pairs, &comparison{finding: place, want: want, got: got, box: tensor.Whole(shape)})
		}
	}
	for _, place := range places(r.got) {
		if r.want.Values[place.Param] == nil {
			r.report.add(place.at(shard.Views(r.got.Values[place.Param])).saying("only in %s", r.b.Name))
		}
	}
	return pairs
}

// commonShape returns the part of two tensors to compare: all, unless one may end in padding rows.
func (r *run) commonShape(name string, want, got tensor.Shape) (tensor.Shape, bool) {
	ofVocabulary := name == model.Param{Role: model.Embedding}.String() || name == model.Param{Role: model.Head}.String()
	if want.Equal(got) || r.want.Spec == nil || !ofVocabulary {
		return want, want.Equal(got)
	}
	rows, ok := commonVocabulary(r.want.Spec, r.got.Spec)
	if !ok || !want.Equal(replaced(got, 0, r.want.Spec.Vocab)) || got[0] != r.got.Spec.Vocab {
		return nil, false
	}
	r.report.warnf("the true vocabulary is unknown on one side, so the %d common rows were compared", rows)
	return replaced(want, 0, rows), true
}

func replicasOf(m *model.Model) []*comparison {
	var replicas []*comparison
	for _, place := range places(m) {
		for _, replica := range shard.Replicas(m.Values[place.Param]) {
			replicas = append(replicas, &comparison{
				finding: place, want: shard.StoredView(replica.Original), got: shard.StoredView(replica.Copy),
				box: tensor.Whole(replica.Copy.Shape), original: &replica.Original,
			})
		}
	}
	return replicas
}

// compareAll fills in the results, and returns the bytes compared.
func (r *run) compareAll(ctx context.Context, all []*comparison, progress func(done, total int64)) (total int64, err error) {
	for _, c := range all {
		total += c.bytes(c.box)
	}
	var mu sync.Mutex
	var done int64
	workers, working := errgroup.WithContext(ctx)
	workers.SetLimit(r.Jobs)
	if r.MaxMemory > 0 {
		workers.SetLimit(min(r.Jobs, max(1, int((r.MaxMemory-programBytes)/compareBytes))))
	}
	for _, c := range all {
		for _, box := range c.parts() {
			if working.Err() != nil {
				break
			}
			workers.Go(func() error {
				defer crash.Catch()
				difference, err := shard.Compare(c.want, c.got, box)
				mu.Lock()
				defer mu.Unlock()
				c.merge(difference)
				if done += c.bytes(box); progress != nil {
					progress(done, total)
				}
				return err
			})
		}
	}
	if err := workers.Wait(); err != nil {
		return 0, err
	}
	return total, ctx.Err()
}

func (c *comparison) bytes(box tensor.Box) int64 {
	return tensor.Info{DType: c.got.DType(), Shape: box.Size}.Size()
}

// parts cuts the box into runs of rows.
func (c *comparison) parts() []tensor.Box {
	n := int((c.bytes(c.box) + compareBytes - 1) / compareBytes)
	if n == 1 {
		return []tensor.Box{c.box}
	}
	var parts []tensor.Box
	for i := range n {
		rows := c.box.Size[0]
		if start, end := i*rows/n, (i+1)*rows/n; end > start {
			parts = append(parts, c.box.With(0, start, end-start))
		}
	}
	return parts
}

// merge gives the same result in any order.
func (c *comparison) merge(d shard.Difference) {
	if d.Count > 0 && (c.result.Count == 0 || slices.Compare(d.First, c.result.First) < 0) {
		c.result.First = d.First
	}
	c.result.Count += d.Count
	c.result.MaxAbs = max(c.result.MaxAbs, d.MaxAbs)
}

func (c *comparison) describe() Finding {
	d := c.result
	element := tensor.Box{Start: d.First, Size: slices.Repeat(tensor.Shape{1}, len(d.First))}
	f := c.finding.at(viewsIn(c.got, element)).saying("%d of %d elements differ, one at %v", d.Count, c.box.Size.Elements(), d.First)
	if d.MaxAbs > 0 {
		f.Message += fmt.Sprintf(", by up to %.3g", d.MaxAbs)
	}
	if c.original != nil {
		f.Cause = fmt.Sprintf("%s: this should be a copy of %v", causeReplicas, c.original)
	}
	return f
}

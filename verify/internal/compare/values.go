package compare

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/loader"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// PartBytes is the most that one goroutine compares at a go, so that a large tensor is shared out.
// Its buffers take less than that.
const PartBytes = 32 << 20

// comparison is one box of two values that should be equal.
type comparison struct {
	loader.Comparison
	finding outcome.Finding // where the values belong
	// original is set if Got is a replica.
	original *tensor.View
	result   shard.Difference
}

func newComparison(finding outcome.Finding, want, got shard.Value, shape tensor.Shape) *comparison {
	return &comparison{Comparison: loader.Comparison{Want: want, Got: got, Box: tensor.Whole(shape)}, finding: finding}
}

// FirstUnequal returns the index of the first pair of values, each of one shape, that differ, or -1.
func FirstUnequal(ctx context.Context, jobs int, pairs [][2]shard.Value) (int, error) {
	all := lists.Map(pairs, func(_ int, pair [2]shard.Value) *comparison {
		return newComparison(outcome.Finding{}, pair[0], pair[1], pair[0].Shape())
	})
	err := compareAll(ctx, jobs, all, nil)
	return slices.IndexFunc(all, func(c *comparison) bool { return c.result.Count > 0 }), err
}

// compareAll fills in the results.
func compareAll(ctx context.Context, jobs int, all []*comparison, progress func(done, total int64)) error {
	type task struct {
		*comparison
		part tensor.Box
	}
	var tasks []task
	var total int64
	for _, c := range all {
		total += c.bytes(c.Box)
		for _, part := range c.parts() {
			tasks = append(tasks, task{c, part})
		}
	}
	var mu sync.Mutex
	var done int64
	return workers.Each(ctx, jobs, len(tasks), func(i int) error {
		t := tasks[i]
		difference, rounded, err := t.compare(t.part)
		mu.Lock()
		defer mu.Unlock()
		t.merge(difference)
		t.Rounding.Add(rounded)
		if done += t.bytes(t.part); progress != nil {
			progress(done, total)
		}
		return err
	})
}

func (c *comparison) compare(box tensor.Box) (d shard.Difference, rounded schemes.Error, err error) {
	if c.Rounded {
		if d, rounded, err = shard.CompareRounded(c.Want, c.Got, box); err != nil {
			err = fmt.Errorf("%s: %w", c.finding.Param, err)
		}
		return d, rounded, err
	}
	d, err = shard.Compare(c.Want, c.Got, box)
	return d, rounded, err
}

func (c *comparison) bytes(box tensor.Box) int64 {
	return tensor.Info{DType: c.Got.DType(), Shape: box.Size}.Size()
}

// parts cuts the box into runs of rows.
func (c *comparison) parts() []tensor.Box {
	n := int(arith.CeilDiv(c.bytes(c.Box), PartBytes))
	if n == 1 {
		return []tensor.Box{c.Box}
	}
	var parts []tensor.Box
	for i := range n {
		rows := c.Box.Size[0]
		if start, end := i*rows/n, (i+1)*rows/n; end > start {
			parts = append(parts, c.Box.With(0, start, end-start))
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

func (c *comparison) describe() outcome.Finding {
	d := c.result
	element := tensor.Box{Start: d.First, Size: slices.Repeat(tensor.Shape{1}, len(d.First))}
	f := c.finding.At(rankview.ViewsIn(c.Got, element)).Saying("%d of %d elements differ, one at %v", d.Count, c.Box.Size.Elements(), d.First)
	if d.MaxAbs > 0 {
		f.Message += fmt.Sprintf(", by up to %.3g", d.MaxAbs)
	}
	if c.Rounded {
		f.Cause = "more than rounding explains"
	}
	if c.original != nil {
		f.Cause = fmt.Sprintf("%s: this should be a copy of %v", outcome.CauseReplicas, c.original)
	}
	return f
}

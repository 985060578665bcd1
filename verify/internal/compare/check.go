package compare

import (
	"context"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/loader"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// TensorCheck compares every parameter with the other side's, and every replica with its original. Between
// its beginning and its end, a forward pass may clear the matrices whose bytes it reads anyway.
// A nil TensorCheck has nothing to compare.
type TensorCheck struct {
	models          *Models
	pairs, replicas []*comparison
	progress        func(done, total int64)
	// waiting lists the comparisons that the pass may clear, by layer.
	waiting map[int][]*loader.Comparison
	later   []*comparison
}

const headLayer, embeddingLayer = -1, -2

// Totals counts the work of a TensorCheck.
type Totals struct {
	Compared, Replicas int
	Bytes              int64
	Different          int
}

// BeginTensors compares what a forward pass does not read, or everything if there will be none.
func (m *Models) BeginTensors(ctx context.Context, forward bool, progress func(done, total int64)) (*TensorCheck, error) {
	t := &TensorCheck{models: m, progress: progress, waiting: map[int][]*loader.Comparison{}}
	if m.B != nil {
		t.pairs = m.pairTensors()
	}
	for _, s := range m.Subjects() {
		t.replicas = append(t.replicas, m.replicasOf(s.Model)...)
	}
	var now []*comparison
	for _, c := range t.all() {
		if layer, ok := t.readIn(c); ok && forward {
			t.waiting[layer], t.later = append(t.waiting[layer], &c.Comparison), append(t.later, c)
		} else {
			now = append(now, c)
		}
	}
	return t, compareAll(ctx, m.Jobs, now, progress)
}

func (t *TensorCheck) all() []*comparison { return slices.Concat(t.pairs, t.replicas) }

// readIn returns the layer in which a forward pass is likely to read a matrix.
func (t *TensorCheck) readIn(c *comparison) (layer int, ok bool) {
	switch spec := t.models.A.Model.Spec; {
	case c.finding.Layer != nil:
		return *c.finding.Layer, len(c.Box.Size) == 2
	case c.is(model.Head), c.is(model.Embedding) && spec != nil && spec.Tied:
		return headLayer, true
	}
	return embeddingLayer, c.is(model.Embedding) && slices.ContainsFunc(t.replicas, func(r *comparison) bool { return r.is(model.Embedding) })
}

func (c *comparison) is(role model.Role) bool {
	return c.finding.Param == model.Param{Role: role}.String()
}

// OfLayer returns the comparisons that wait for a layer's bytes.
func (t *TensorCheck) OfLayer(layer int) []*loader.Comparison {
	if t == nil {
		return nil
	}
	return t.waiting[layer]
}

// OfHead returns the comparisons that wait for the head's bytes.
func (t *TensorCheck) OfHead() []*loader.Comparison { return t.OfLayer(headLayer) }

// OfEmbedding returns the comparisons that wait for the embedding's bytes. There are none unless it has replicas:
// a single copy is compared on the host, since the forward pass reads only a few of its rows.
func (t *TensorCheck) OfEmbedding() []*loader.Comparison { return t.OfLayer(embeddingLayer) }

// Doubts reports whether any comparison so far has failed, or is likely to.
func (t *TensorCheck) Doubts() bool {
	return t != nil && slices.ContainsFunc(t.all(), func(c *comparison) bool { return c.Doubted || c.result.Count > 0 })
}

// Finish compares what has not been cleared, and puts the check's findings first in the log.
func (t *TensorCheck) Finish(ctx context.Context) (Totals, error) {
	m, totals := t.models, Totals{Compared: len(t.pairs), Replicas: len(t.replicas)}
	if err := compareAll(ctx, m.Jobs, slices.DeleteFunc(t.later, func(c *comparison) bool { return c.Cleared }), t.progress); err != nil {
		return totals, err
	}
	for _, c := range t.all() {
		if totals.Bytes += c.bytes(c.Box); c.result.Count > 0 {
			m.Log.Add(c.describe())
		}
	}
	m.sumRounding(t.pairs)
	if m.B != nil {
		if err := m.comparePadding(ctx); err != nil {
			return totals, err
		}
	}
	totals.Different = m.Log.PutFirst(outcome.Tensors)
	return totals, nil
}

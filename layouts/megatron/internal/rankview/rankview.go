// Package rankview reads stored tensors as Megatron's modules do in their forward pass. It is the check on
// the placement in package blocks, so it must not import that, and repeats its names and arithmetic on purpose.
package rankview

import (
	"fmt"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

// A module is a part of one rank's model.
type module struct {
	state  disk.State
	prefix string
	// index selects from the leading axes of a global tensor: the layer, then the expert.
	index []int
}

func (m module) child(name string) module {
	m.prefix += name + "."
	return m
}

// get returns the first of the named tensors that is stored.
func (m module) get(names ...string) verify.Weight {
	for _, name := range names {
		if stored := m.state[m.prefix+name]; stored != nil {
			w := verify.FromValue(stored)
			for _, i := range m.index {
				w = w.Select(0, i)
			}
			return w
		}
	}
	return verify.Weight{}
}

// gathered is the output of a column-parallel layer after an all-gather.
func gathered(group []module, name string) verify.Weight {
	parts := make([]verify.Weight, len(group))
	for r, m := range group {
		parts[r] = m.get(name)
	}
	return verify.Join(0, parts...)
}

// A layer is one layer as the ranks of its pipeline stage hold it. The views fill in out.
type layer struct {
	*Checkpoint
	spec *model.Layer
	// ranks lists all those of the stage, and group the first tensor group.
	ranks, group []module
	out          verify.Layer
}

// views holds the view of each kind of block. Each is registered by its file, block_KIND.go.
var views = map[model.BlockKind]func(l *layer, b model.Block){}

// suffix ends the names of a block's modules in a layer of two sublayers.
func (l *layer) suffix(b model.Block) string {
	if l.spec.Double {
		return fmt.Sprint("_", b.Sublayer)
	}
	return ""
}

// Checkpoint implements verify.Ranks.
type Checkpoint struct {
	Spec *model.Spec
	// Stages[p][r] is rank r of pipeline stage p.
	Stages      [][]*disk.Rank
	TP, EP, ETP int
	// Global says that the one rank has loaded the global tensors of a torch_dist checkpoint.
	Global bool
	// ExtendEP makes tensor ranks deal out whole experts. SkipsShared says that a layer with zero
	// experts never calls its shared ones.
	ExtendEP, SkipsShared bool
}

// models returns the model chunk v of each rank of a stage.
func (c *Checkpoint) models(stage, v int) []module {
	modules := make([]module, len(c.Stages[stage]))
	for r, saved := range c.Stages[stage] {
		modules[r] = module{state: saved.Chunks[v]}
	}
	return modules
}

// Outer takes the embedding from the first chunk, the head from the last, and the norm from the last that has one.
func (c *Checkpoint) Outer() (verify.Outer, error) {
	var o verify.Outer
	var last []module
	for v := range c.Stages[0][0].Chunks {
		for stage := range c.Stages {
			last = c.models(stage, v)
			if norm := last[0].get("decoder.final_layernorm.weight", "final_layernorm.weight", "decoder.final_norm.weight"); !norm.Absent() {
				o.Norm, o.Collapse = norm, verify.Share{}
				addCollapse(o.Collapse, model.Collapse(), last[0].child("decoder"))
			}
		}
	}
	for r, first := range c.models(0, 0)[:c.TP] {
		o.Embedding = append(o.Embedding, first.get("embedding.word_embeddings.weight"))
		o.Head = append(o.Head, last[r].get("output_layer.weight", "embedding.word_embeddings.weight"))
	}
	return o, nil
}

// Layer has each block's view read the ranks that hold the layer.
func (c *Checkpoint) Layer(i int) (verify.Layer, error) {
	l := &layer{Checkpoint: c, spec: c.Spec.Layer(i), ranks: c.holders(i)}
	if l.ranks == nil {
		return verify.Layer{}, fmt.Errorf("no pipeline stage holds layer %d", i)
	}
	holders := l.ranks
	l.out.Sublayers = make([]verify.Sublayer, l.spec.Sublayers())
	for n, b := range l.spec.Blocks() {
		l.ranks = ownLayers(holders, n)
		l.group = l.ranks[:c.TP]
		view := views[b.Kind]
		if view == nil {
			return verify.Layer{}, fmt.Errorf("layer %d: moeckpt does not know how Megatron's ranks run a block of kind %q", i, b.Kind)
		}
		view(l, b)
	}
	return l.out, nil
}

// holders finds layer i by following a token, which passes through every stage once for each virtual stage.
func (c *Checkpoint) holders(i int) []module {
	if i >= len(c.Spec.Layers) {
		return c.mtpBlocks(i)
	}
	if all := c.Stages[0][0].Chunks[0]; c.Global && !all.HasPrefix("decoder.layers.0.") {
		return []module{{state: all, prefix: "decoder.layers.", index: []int{i}}}
	}
	for v := range c.Stages[0][0].Chunks {
		for stage := range c.Stages {
			ranks := c.models(stage, v)
			if held := ranks[0].state.CountLayers(); i >= held {
				i -= held
				continue
			}
			for r := range ranks {
				ranks[r].prefix = fmt.Sprintf("decoder.layers.%d.", i)
			}
			return ranks
		}
	}
	return nil
}

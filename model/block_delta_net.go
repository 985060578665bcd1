package model

import (
	"cmp"
	"fmt"

	"github.com/moeckpt/moeckpt/tensor"
)

// DeltaNetBlock is a gated delta net, the linear attention of Qwen3-Next and Qwen3.5.
const DeltaNetBlock BlockKind = "delta net"

// DeltaNet describes a gated delta net. Each value head keeps a state [KeyDim, ValueDim], and value head j
// uses the query and key of head j / (ValueHeads / KeyHeads).
type DeltaNet struct {
	KeyHeads, ValueHeads int
	KeyDim, ValueDim     int
	// Kernel is the length of the causal convolution over queries, keys and values.
	Kernel int
}

// Keys returns the width of all queries, which is also that of all keys.
func (d *DeltaNet) Keys() int { return d.KeyHeads * d.KeyDim }

// Values returns the width of all values.
func (d *DeltaNet) Values() int { return d.ValueHeads * d.ValueDim }

// The roles of a delta net. The norm before it is an AttentionNorm.
const (
	DeltaQKV       Role = "delta qkv"   // all queries, then all keys, then all values
	DeltaGate      Role = "delta gate"  // z, which gates the output
	DeltaBeta      Role = "delta beta"  // b, how strongly a token writes the state
	DeltaAlpha     Role = "delta alpha" // a, how much of the state a token forgets
	DeltaConv      Role = "delta convolution"
	DeltaStepBias  Role = "delta dt bias"
	DeltaLogRate   Role = "delta a log"
	DeltaStateNorm Role = "delta output norm" // a plain weight, even where the other norms are zero-centred
	DeltaOutput    Role = "delta output"
)

// maxKernel is far above the 4 of every published model.
const maxKernel = 1 << 10

var inDeltaNet = module{path: named("linear_attn")}

var deltaNetDef = blockDef{
	kind:      DeltaNetBlock,
	mixer:     true,
	in:        func(l *Layer) bool { return l.DeltaNet != DeltaNet{} },
	field:     func(l *Layer) any { return &l.DeltaNet },
	normalise: func(l *Layer, _ int) error { return l.DeltaNet.check() },
	splits:    func(l *Layer) Splits { return Splits{TP: l.DeltaNet.KeyHeads} },
	params: []paramDef{
		{AttentionNorm, ClassNorm, inAttentionNorm, "weight", hiddenVector},
		{DeltaQKV, ClassProjection, inDeltaNet, "in_proj_qkv.weight", func(s sizes) tensor.Shape { return shape(s.DeltaNet.convolved(), s.hidden) }},
		{DeltaGate, ClassProjection, inDeltaNet, "in_proj_z.weight", func(s sizes) tensor.Shape { return shape(s.DeltaNet.Values(), s.hidden) }},
		{DeltaBeta, ClassMatrix, inDeltaNet, "in_proj_b.weight", func(s sizes) tensor.Shape { return shape(s.DeltaNet.ValueHeads, s.hidden) }},
		{DeltaAlpha, ClassMatrix, inDeltaNet, "in_proj_a.weight", func(s sizes) tensor.Shape { return shape(s.DeltaNet.ValueHeads, s.hidden) }},
		{DeltaConv, ClassMatrix, inDeltaNet, "conv1d.weight", func(s sizes) tensor.Shape { return shape(s.DeltaNet.convolved(), 1, s.DeltaNet.Kernel) }},
		{DeltaStepBias, ClassVector, inDeltaNet, "dt_bias", func(s sizes) tensor.Shape { return shape(s.DeltaNet.ValueHeads) }},
		{DeltaLogRate, ClassVector, inDeltaNet, "A_log", func(s sizes) tensor.Shape { return shape(s.DeltaNet.ValueHeads) }},
		{DeltaStateNorm, ClassNorm, inDeltaNet, "norm.weight", func(s sizes) tensor.Shape { return shape(s.DeltaNet.ValueDim) }},
		{DeltaOutput, ClassProjection, inDeltaNet, "out_proj.weight", func(s sizes) tensor.Shape { return shape(s.hidden, s.DeltaNet.Values()) }},
	},
}

func (d *DeltaNet) convolved() int { return 2*d.Keys() + d.Values() }

func (d *DeltaNet) check() error {
	if err := cmp.Or(
		inRange("the number of the delta net's value heads", d.ValueHeads, 1, maxSize),
		inRange("the number of its key heads", d.KeyHeads, 1, d.ValueHeads),
		inRange("the size of its key heads", d.KeyDim, 1, maxSize/max(d.KeyHeads, 1)),
		inRange("the size of its value heads", d.ValueDim, 1, maxSize/max(d.ValueHeads, 1)),
		inRange("the length of its convolution", d.Kernel, 1, maxKernel),
	); err != nil {
		return err
	}
	if d.ValueHeads%d.KeyHeads != 0 {
		return fmt.Errorf("%d key heads do not divide the delta net's %d value heads", d.KeyHeads, d.ValueHeads)
	}
	return nil
}

// ZeroCentred reports whether the norm in a role multiplies by 1 + weight.
func (s *Spec) ZeroCentred(role Role) bool {
	return s.ZeroCentredNorms && role.Class() == ClassNorm && role != DeltaStateNorm && role != MambaStateNorm
}

package model

import (
	"cmp"
	"fmt"

	"github.com/moeckpt/moeckpt/tensor"
)

// MambaBlock is a Mamba-2 mixer.
const MambaBlock BlockKind = "mamba"

// Mamba describes a Mamba-2 mixer. Each head keeps a state [State, HeadDim]. The heads form Groups, which
// share B and C, and each group's output is normed on its own.
type Mamba struct {
	Heads, HeadDim int
	Groups, State  int
	// Kernel is the length of the causal convolution over x, B and C.
	Kernel int
}

// Inner returns the width of x, which is also that of z.
func (m *Mamba) Inner() int { return m.Heads * m.HeadDim }

// States returns the width of B, which is also that of C.
func (m *Mamba) States() int { return m.Groups * m.State }

// The roles of a Mamba-2 mixer. The norm before it is an AttentionNorm.
const (
	MambaInput     Role = "mamba input"       // z, x, B, C and dt, in that order
	MambaConv      Role = "mamba convolution" // x, B and C
	MambaConvBias  Role = "mamba convolution bias"
	MambaStepBias  Role = "mamba dt bias"
	MambaLogRate   Role = "mamba a log"
	MambaSkip      Role = "mamba d"
	MambaStateNorm Role = "mamba output norm" // a plain weight, even where the other norms are zero-centred
	MambaOutput    Role = "mamba output"
)

var inMamba = module{path: named("mixer")}

var mambaDef = blockDef{
	kind:      MambaBlock,
	mixer:     true,
	in:        func(l *Layer) bool { return l.Mamba != Mamba{} },
	field:     func(l *Layer) any { return &l.Mamba },
	normalise: func(l *Layer, _ int) error { return l.Mamba.check() },
	splits:    func(l *Layer) Splits { return Splits{TP: l.Mamba.Groups} },
	params: []paramDef{
		{AttentionNorm, ClassNorm, inAttentionNorm, "weight", hiddenVector},
		{MambaInput, ClassProjection, inMamba, "in_proj.weight", func(s sizes) tensor.Shape { return shape(s.Mamba.projected(), s.hidden) }},
		{MambaConv, ClassMatrix, inMamba, "conv1d.weight", func(s sizes) tensor.Shape { return shape(s.Mamba.convolved(), 1, s.Mamba.Kernel) }},
		{MambaConvBias, ClassVector, inMamba, "conv1d.bias", func(s sizes) tensor.Shape { return shape(s.Mamba.convolved()) }},
		{MambaStepBias, ClassVector, inMamba, "dt_bias", func(s sizes) tensor.Shape { return shape(s.Mamba.Heads) }},
		{MambaLogRate, ClassVector, inMamba, "A_log", func(s sizes) tensor.Shape { return shape(s.Mamba.Heads) }},
		{MambaSkip, ClassVector, inMamba, "D", func(s sizes) tensor.Shape { return shape(s.Mamba.Heads) }},
		{MambaStateNorm, ClassNorm, inMamba, "norm.weight", func(s sizes) tensor.Shape { return shape(s.Mamba.Inner()) }},
		{MambaOutput, ClassProjection, inMamba, "out_proj.weight", func(s sizes) tensor.Shape { return shape(s.hidden, s.Mamba.Inner()) }},
	},
}

func (m *Mamba) convolved() int { return m.Inner() + 2*m.States() }
func (m *Mamba) projected() int { return m.Inner() + m.convolved() + m.Heads }

func (m *Mamba) check() error {
	if err := cmp.Or(
		inRange("the number of Mamba heads", m.Heads, 1, maxSize),
		inRange("the number of their groups", m.Groups, 1, m.Heads),
		inRange("the size of a Mamba head", m.HeadDim, 1, maxSize/max(m.Heads, 1)),
		inRange("the size of its state", m.State, 1, maxSize/max(m.Groups, 1)),
		inRange("the length of its convolution", m.Kernel, 1, maxKernel),
	); err != nil {
		return err
	}
	if m.Heads%m.Groups != 0 {
		return fmt.Errorf("%d groups do not divide %d Mamba heads", m.Groups, m.Heads)
	}
	return nil
}

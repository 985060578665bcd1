package model

import (
	"cmp"
	"fmt"

	"github.com/moeckpt/moeckpt/tensor"
)

// MLPBlock is a dense MLP.
const MLPBlock BlockKind = "dense mlp"

// The roles of a dense MLP. An MoE block has the same norm.
const (
	MLPNorm   Role = "mlp norm"
	DenseGate Role = "dense gate"
	DenseUp   Role = "dense up"
	DenseDown Role = "dense down"
)

var (
	inMLPNorm = module{path: named("post_attention_layernorm"), numbered: true}
	inDense   = module{path: func(n Names) string { return cmp.Or(n.Dense, "mlp") }, numbered: true}
)

var mlpDef = blockDef{
	kind:      MLPBlock,
	in:        func(l *Layer) bool { return l.Dense != 0 },
	field:     func(l *Layer) any { return &l.Dense },
	normalise: func(l *Layer, _ int) error { return l.checkDense() },
	splits:    func(l *Layer) Splits { return Splits{TP: l.Dense} },
	params: []paramDef{
		{MLPNorm, ClassNorm, inMLPNorm, "weight", hiddenVector},
		{DenseGate, ClassProjection, inDense, "gate_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.MLPActivation().Gated(), s.Dense, s.hidden) }},
		{DenseUp, ClassProjection, inDense, "up_proj.weight", func(s sizes) tensor.Shape { return shape(s.Dense, s.hidden) }},
		{DenseDown, ClassProjection, inDense, "down_proj.weight", func(s sizes) tensor.Shape { return shape(s.hidden, s.Dense) }},
	},
}

// MLPActivation returns the activation of the dense MLP.
func (l *Layer) MLPActivation() Activation {
	return Activation{Kind: cmp.Or(l.DenseActivation, SwiGLU)}
}

func (l *Layer) checkDense() error {
	if kind := l.MLPActivation().Kind; kind != SwiGLU && kind != SquaredReLU {
		return fmt.Errorf("a dense MLP cannot have the activation %s", kind)
	}
	return inRange("the dense width", l.Dense, 1, maxSize)
}

package blocks

import (
	"slices"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

func init() {
	register(model.MLPBlock, &kind{
		keys: "swiglu squared_relu quick_geglu glu_linear_offset activation_func_clamp_value",
		read: readMLP, usual: true, describe: describeMLP, place: placeMLP,
		alike: func(arch *Architecture, l *model.Layer) bool {
			return l.Dense == arch.Dense && l.DenseActivation == arch.denseLayer().DenseActivation
		},
		splits: func(arch *Architecture, _ Dialect, _ int) []split {
			return []split{{arch.Dense, "channels of the dense MLP"}}
		},
	})
}

const quickGELUAlpha = 1.702

func (arch *Architecture) denseLayer() *model.Layer { return arch.first[model.MLPBlock] }

func placeMLP(p *placer, b model.Block) {
	double := p.settings().Double
	module := cond.Pick(double, "mlps"+p.suffix(b), "mlp")
	p.norm(b.Norm, "pre_mlp_layernorm"+p.suffix(b), module+".linear_fc1", p.TE && !double)
	p.mlp(module, model.DenseGate, model.DenseUp, model.DenseDown)
}

func (p *placer) mlp(module string, gate, up, down model.Role) {
	p.add(module+".linear_fc1.weight", p.fc1(p.Dense, gate, up))
	p.add(module+".linear_fc2.weight", p.Dense.columns(p.param(down)))
}

// fc1 holds a rank's own gate rows and then its own up rows.
func (p *placer) fc1(s Share, gate, up model.Role) shard.Expr {
	if !p.has(gate) {
		return s.rows(p.param(up))
	}
	return shard.Concat(0, s.rows(p.param(gate)), s.rows(p.param(up)))
}

// readMLP gives an MLP to the layers that have no feed-forward part yet, and to those with two sublayers.
func readMLP(a *Reader, spec *model.Spec) {
	for i := range spec.Layers {
		layer := &spec.Layers[i]
		if layer.Double || !slices.ContainsFunc(layer.Blocks(), func(b model.Block) bool { return !b.IsMixer() }) {
			layer.Dense = a.Need("ffn_hidden_size", args.MaxSize)
			layer.DenseActivation = a.plainActivation()
		}
	}
}

// plainActivation returns the activation, if dense layers and shared experts can have it.
func (a *Reader) plainActivation() model.ActivationKind {
	kind := a.activation().Kind
	if kind != model.SwiGLU && kind != model.SquaredReLU || a.On("add_bias_linear") {
		a.Failf("dense layers and shared experts need swiglu or squared_relu, and no add_bias_linear; moeckpt cannot convert others")
	}
	return kind
}

func (a *Reader) activation() model.Activation {
	limit, offset := a.Number("activation_func_clamp_value", 0), a.Number("glu_linear_offset", 0)
	switch {
	case a.On("squared_relu") && (a.On("swiglu") || a.On("quick_geglu") || offset != 0 || limit != 0):
		a.Reject("squared_relu", "False beside a gated or clamped activation")
	case a.On("squared_relu"):
		return model.Activation{Kind: model.SquaredReLU}
	case a.On("quick_geglu") && offset == 1 && limit > 0:
		return model.Activation{Kind: model.ClampedSwiGLU, Alpha: quickGELUAlpha, Limit: limit}
	case a.On("swiglu") && !a.On("quick_geglu") && offset == 0 && limit > 0 && a.hasVariantOf(model.CompressedAttentionBlock):
		return model.Activation{Kind: model.LimitedSwiGLU, Limit: limit}
	case a.On("quick_geglu") || offset != 0 || limit != 0:
		a.Failf("quick_geglu, glu_linear_offset 1 and activation_func_clamp_value must come together; moeckpt cannot convert other mixtures")
	case !a.On("swiglu") && a.Has(GemmaKey):
		return model.Activation{Kind: model.GeGLU}
	case !a.On("swiglu"):
		return model.Activation{Kind: model.GELU}
	}
	return model.Activation{Kind: model.SwiGLU}
}

// describeMLP leaves the activation to the experts if there are any, since one arg serves both.
func describeMLP(arch *Architecture, s *args.Settings) {
	if kind := arch.denseLayer().MLPActivation().Kind; arch.MoE.Experts == 0 {
		s.Add("swiglu", kind == model.SwiGLU)
		s.Add("squared_relu", kind == model.SquaredReLU)
	}
}

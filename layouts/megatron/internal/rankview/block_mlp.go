package rankview

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

func init() { views[model.MLPBlock] = denseMLP }

func denseMLP(l *layer, b model.Block) {
	name, out := "mlp", &l.out.Sublayers[b.Sublayer]
	if l.spec.Double {
		name = "mlps" + l.suffix(b)
	}
	out.MLPNorm = l.group[0].get("pre_mlp_layernorm"+l.suffix(b)+".weight", name+".linear_fc1.layer_norm_weight")
	for _, m := range l.group {
		out.Dense = append(out.Dense, mlp(m.child(name), "", l.spec.MLPActivation().Gated()))
	}
}

func mlp(m module, suffix string, gated bool) verify.MLP {
	return gatedHalves(verify.MLP{
		Up: m.get("linear_fc1.weight" + suffix), UpBias: m.get("linear_fc1.bias" + suffix),
		Down: m.get("linear_fc2.weight" + suffix), DownBias: m.get("linear_fc2.bias" + suffix),
	}, gated)
}

// gatedHalves chunks the output of a rank's fc1 in two, and gates the second half by the first.
func gatedHalves(m verify.MLP, gated bool) verify.MLP {
	if gated {
		m.Gate, m.Up = m.Up.Chunk(0, 0, 2), m.Up.Chunk(0, 1, 2)
		m.GateBias, m.UpBias = m.UpBias.Chunk(0, 0, 2), m.UpBias.Chunk(0, 1, 2)
	}
	return m
}

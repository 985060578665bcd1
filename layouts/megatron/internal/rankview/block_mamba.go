package rankview

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

func init() { views[model.MambaBlock] = mamba }

// mamba hands each rank's tensors over whole, since a rank is a smaller mixer with its sections in the same order.
func mamba(l *layer, b model.Block) {
	for _, m := range l.group {
		m = m.child("mixer")
		conv := func(part string) verify.Weight {
			if own := m.get("conv1d_" + part); !own.Absent() {
				return own
			}
			return m.merged("conv1d."+part, "x", "B", "C")
		}
		l.give(b, verify.Share{
			b.Norm:           m.get("in_proj.layer_norm_weight"),
			model.MambaInput: m.merged("in_proj.weight", "z", "x", "B", "C", "dt"),
			model.MambaConv:  conv("weight"), model.MambaConvBias: conv("bias"),
			model.MambaStepBias: m.get("dt_bias"), model.MambaLogRate: m.get("A_log"), model.MambaSkip: m.get("D"),
			model.MambaStateNorm: m.get("norm.weight"), model.MambaOutput: m.get("out_proj.weight"),
		})
	}
}

package rankview

import (
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

func init() { views[model.DeltaNetBlock] = deltaNet }

// deltaNet splits the output of each rank's in_proj by the sizes of its own heads.
func deltaNet(l *layer, b model.Block) {
	d, tp := &l.spec.DeltaNet, len(l.group)
	values, heads := d.ValueHeads/tp*d.ValueDim, d.ValueHeads/tp
	qkv := 2*(d.KeyHeads/tp)*d.KeyDim + values
	for _, m := range l.group {
		m = m.child("self_attention")
		in, norm := m.merged("in_proj.weight", "query", "key", "value", "z", "beta", "alpha"), m.get("out_norm.weight")
		if l.Spec.ZeroCentredNorms && !norm.Absent() && norm.Err() == nil {
			norm = verify.FromValue(plusOne{norm})
		}
		l.give(b, verify.Share{
			b.Norm:           m.get("in_proj.layer_norm_weight"),
			model.DeltaQKV:   in.Narrow(0, 0, qkv),
			model.DeltaGate:  in.Narrow(0, qkv, values),
			model.DeltaBeta:  in.Narrow(0, qkv+values, heads),
			model.DeltaAlpha: in.Narrow(0, qkv+values+heads, heads),
			model.DeltaConv:  m.merged("conv1d.weight", "query", "key", "value"),

			model.DeltaStepBias: m.get("dt_bias"), model.DeltaLogRate: m.get("A_log"),
			model.DeltaStateNorm: norm, model.DeltaOutput: m.get("out_proj.weight"),
		})
	}
}

// give adds the next rank's share of a block.
func (l *layer) give(b model.Block, share verify.Share) {
	if l.out.Blocks == nil {
		l.out.Blocks = map[model.Block][]verify.Share{}
	}
	l.out.Blocks[b] = append(l.out.Blocks[b], share)
}

// merged returns a parameter that loading torch_dist puts together from the named sections.
func (m module) merged(name string, sections ...string) verify.Weight {
	if whole := m.get(name); !whole.Absent() {
		return whole
	}
	parts := make([]verify.Weight, len(sections))
	for i, section := range sections {
		parts[i] = m.get(name + "." + section)
	}
	return verify.Join(0, parts...)
}

// plusOne is what a zero-centred norm multiplies by.
type plusOne struct{ verify.Weight }

func (plusOne) DType() tensor.DType { return tensor.F32 }

func (w plusOne) Read(box tensor.Box, dst tensor.Block) error {
	stored := tensor.NewBlock(tensor.F32, w.Shape())
	if err := w.Weight.Read(tensor.Whole(w.Shape()), stored); err != nil {
		return err
	}
	values := kernels.Floats(stored)
	for i := range values {
		values[i]++
	}
	return kernels.Copy(dst, kernels.FloatBlock(values, stored.Shape).Slice(box))
}

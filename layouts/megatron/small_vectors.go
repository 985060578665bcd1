package megatron

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A few vectors of the recurrent mixers are not stored as they are published. Megatron holds them in the type of the
// other weights, and since it zero-centres all norms or none, it stores less one a norm that the model leaves plain.
// Both directions look at the values: a vector takes the narrow type if that is exact, and else F32.
// moeckpt.json keeps what reading would not bring back, bit for bit.

// A restored vector is one of the model's, computed from what Megatron stored.
type restored struct {
	shard.Value
	stored shard.Value
	offset float32
}

// AsTrained serves model.AsTrained.
func (r restored) AsTrained() (stored shard.Value, offset float32) { return r.stored, r.offset }

func (r restored) Operands() []shard.Value { return []shard.Value{r.stored} }

// A restated vector is one for Megatron's files, computed from the model's.
type restated struct {
	shard.Value
	source shard.Value
}

func (r restated) Operands() []shard.Value { return []shard.Value{r.source} }

// asStored returns a weight that was read from Megatron as its files have it.
func asStored(v shard.Value) shard.Value {
	if r, ok := v.(restored); ok {
		return r.stored
	}
	return v
}

// shift returns a block plus a number: in dtype if that is exact, and else in F32. inexact counts what even F32 rounds.
func shift(block tensor.Block, by float32, dtype tensor.DType) (sum tensor.Block, inexact int) {
	values := kernels.Floats(block)
	for i, x := range values {
		if by != 0 && !math.IsNaN(float64(x)) {
			values[i] = x + by
			inexact += cond.Pick(values[i]-by == x, 0, 1)
		}
	}
	sum = kernels.FloatBlock(values, block.Shape)
	if narrow, changed := roundTo(sum, dtype); changed == 0 {
		return narrow, inexact
	}
	return sum, inexact
}

// roundTo returns a block in another type, and the number of values that this changes.
func roundTo(block tensor.Block, dtype tensor.DType) (rounded tensor.Block, changed int) {
	rounded = tensor.NewBlock(dtype, block.Shape)
	if kernels.Copy(rounded, block) != nil { // an overflow
		return rounded, block.Shape.Elements()
	}
	after := kernels.Floats(rounded)
	for i, before := range kernels.Floats(block) {
		changed += cond.Pick(math.Float32bits(before) == math.Float32bits(after[i]), 0, 1)
	}
	return rounded, changed
}

func sameBits(a, b tensor.Block) bool { return a.DType == b.DType && slices.Equal(a.Data, b.Data) }

// A notedVector is the type in which a vector came, and its bytes if the type alone does not restore them.
type notedVector struct {
	DType string `json:"dtype"`
	Data  []byte `json:"data,omitempty"`
}

// restore returns the model's vector for a stored one. Noted bytes count only while they still give what is stored.
func (n notedVector) restore(stored tensor.Block, offset float32) (_ tensor.Block, inexact int) {
	dtype := stored.DType
	for _, noted := range []tensor.DType{tensor.BF16, tensor.F16, tensor.F32} {
		dtype = cond.Pick(n.DType == noted.String(), noted, dtype)
	}
	if len(n.Data) == stored.Shape.Elements()*dtype.Size() {
		original := tensor.BlockOf(n.Data, dtype, stored.Shape)
		if again, _ := shift(original, -offset, stored.DType); sameBits(again, stored) {
			return original, 0
		}
	}
	return shift(stored, offset, dtype)
}

// restoreVectors replaces the stored values of these vectors by the model's.
func (r *reading) restoreVectors(values shard.Values, noted map[string]notedVector) error {
	arch, inexact := r.arch(), 0
	lessOne := arch.LessOne()
	for _, param := range arch.Rounded() {
		name, offset := param.String(), cond.Pick[float32](slices.Contains(lessOne, param), 1, 0)
		if offset == 0 && noted[name].DType == "" {
			continue
		}
		stored, err := shard.Load(values[name], values[name].DType())
		if err != nil {
			return err
		}
		own, lost := noted[name].restore(stored, offset)
		values[name], inexact = restored{shard.Constant(own), values[name], offset}, inexact+lost
	}
	if inexact > 0 {
		r.Warnf("out_norm is stored less one, and float32 cannot add one exactly to %d of its values: "+
			"outside Megatron's layouts they are rounded to float32", inexact)
	}
	return nil
}

// restateVectors puts these vectors among the plan's own values, and warns of those that loading will round.
// What Megatron stored is written as it was.
func (p *plan) restateVectors(fromMegatron bool) error {
	dtype, lessOne, rounded := p.dtype(), p.arch.LessOne(), 0
	var roles []string
	for _, param := range p.arch.Rounded() {
		name, offset := param.String(), cond.Pick[float32](slices.Contains(lessOne, param), 1, 0)
		v := p.model.Values[name]
		if v == nil { // which the planner reports
			continue
		}
		own, err := shard.Load(v, v.DType())
		if err != nil {
			return err
		}
		if _, wasRestored := v.(restored); wasRestored || fromMegatron && offset == 0 {
			v = asStored(v)
		} else {
			block, _ := shift(own, -offset, dtype)
			v = restated{shard.Constant(block), v}
		}
		stored, err := shard.Load(v, v.DType())
		if err != nil {
			return err
		}
		p.own[name] = v
		p.noteVector(name, own, stored, offset)
		if _, changed := roundTo(stored, dtype); changed > 0 {
			rounded, roles = rounded+changed, append(roles, string(param.Role))
		}
	}
	p.warn(cond.Text(rounded > 0, fmt.Sprintf("%s cannot hold %d values (in the %s): the files keep them in float32, but %s rounds them as it loads them",
		torchtype.Name(dtype), rounded, strings.Join(slices.Compact(roles), ", the "), p.arch.Framework.Name)))
	return nil
}

// warnOfRouters says that loading rounds routers which are published in F32. They are large, so only the first is measured.
func (p *plan) warnOfRouters() error {
	layer := slices.IndexFunc(p.arch.Layers, func(l model.Layer) bool { return l.MoE.Experts > 0 })
	router := p.model.Values[model.Param{Role: model.RouterWeight, Layer: layer}.String()]
	if router == nil || p.dtype().Holds(router.DType()) {
		return nil
	}
	stored, err := shard.Load(router, router.DType())
	if err != nil {
		return err
	}
	_, changed := roundTo(stored, p.dtype())
	p.warn(cond.Text(changed > 0, fmt.Sprintf("%s cannot hold %d of the %d values in the router of layer %d: the files keep the routers in %s, but %s rounds them as it loads them",
		torchtype.Name(p.dtype()), changed, stored.Shape.Elements(), layer, torchtype.Name(router.DType()), p.arch.Framework.Name)))
	return nil
}

// noteVector notes the least that brings a vector back.
func (p *plan) noteVector(name string, own, stored tensor.Block, offset float32) {
	for _, noted := range []notedVector{{}, {DType: own.DType.String()}, {own.DType.String(), own.Data}} {
		if back, _ := noted.restore(stored, offset); sameBits(back, own) {
			if noted.DType != "" {
				p.noted[name] = noted
			}
			return
		}
	}
}

package conversion

import (
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"strings"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// takeMasters puts the optimizer's float32 copies in the place of the source's weights.
func (c *Conversion) takeMasters(ctx context.Context) (err error) {
	src := c.source
	if err := src.ReadTraining(ctx); err != nil {
		return fmt.Errorf("--master-weights: %w", err)
	}
	c.states = src.TrainingValues()
	maps.DeleteFunc(c.states, func(name string, _ shard.Value) bool { return !strings.HasSuffix(name, model.Master.Of("")) })
	m := *src.Model
	m.Values, m.Padding = maps.Clone(m.Values), maps.Clone(m.Padding)
	for name, weight := range m.Values {
		if master := src.Training.Values[model.Master.Of(name)]; master != nil {
			weight, offset := model.AsTrained(weight)
			if m.Values[name], err = addOffset(shard.RoundsTo(master, weight), offset); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			if c.replacedDType == 0 || weight.DType().Size() < c.replacedDType.Size() {
				c.replacedDType = weight.DType()
			}
		}
	}
	if c.replacedDType == 0 {
		return fmt.Errorf("--master-weights: the optimizer of %s updates the weights themselves, and keeps no float32 copies", src.Path)
	}
	for role, rows := range m.Padding {
		if master := src.Training.Padding[model.Master.Of(model.PaddingName(role))]; master != nil && master.Shape().Equal(rows.Shape()) {
			m.Padding[role] = shard.RoundsTo(master, rows)
		}
	}
	src.Model, err = m.Cast(tensor.F32)
	return err
}

// addOffset adds an offset to every element. Only small tensors, such as norms, have one, so the value is loaded whole.
func addOffset(v shard.Value, offset float32) (shard.Value, error) {
	if offset == 0 {
		return v, nil
	}
	block, err := shard.Load(v, tensor.F32)
	for i, x := range kernels.Floats(block) {
		binary.LittleEndian.PutUint32(block.Data[4*i:], math.Float32bits(x+offset))
	}
	return shard.Constant(block), err
}

// rounding returns the coarsest type whose rounding lies between the source's weights and the output's, or 0.
// Masters differ from the weights that they replace by the rounding to those weights' type.
func (c *Conversion) rounding() tensor.DType {
	cast, replaced := c.model.RoundedTo, c.replacedDType
	if replaced != 0 && replaced != tensor.F32 && (cast == 0 || cast == tensor.F16) {
		return replaced
	}
	return cast
}

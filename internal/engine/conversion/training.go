package conversion

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"strings"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/shard/run"
	"github.com/moeckpt/moeckpt/tensor"
)

var errFormWithoutState = errors.New("--optimizer-form needs optimizer state to write; give --with-optimizer, or reshard a checkpoint that has it")

var errEditWithState = errors.New("optimizer state cannot be carried through an edit, a cast or a quantisation, since it would no longer match the weights")

// carries reports whether the training state is asked for.
func (c *Conversion) carries() bool {
	e := c.options.Edits
	return e.WithOptimizer || c.options.Reshard && !e.WeightsOnly && c.source.HasTraining()
}

// alsoRefuseState adds to the refusal of an edit that, once mended, it would still rule out the state.
func (c *Conversion) alsoRefuseState(err error) error {
	if !c.carries() || !c.options.Edits.ChangeWeights() {
		return err
	}
	return c.offerWeightsOnly(fmt.Errorf("%w. Also, %w", err, errEditWithState))
}

// takeTraining reads the source's training state if it is to be carried, or to supply the weights.
func (c *Conversion) takeTraining(ctx context.Context) error {
	e, src := c.options.Edits, c.source
	switch {
	case e.WithOptimizer && e.WeightsOnly:
		return errors.New("--with-optimizer and --weights-only exclude each other")
	case c.carries():
		err := c.checkCarriable()
		if err == nil {
			err = src.ReadTraining(ctx)
		}
		c.Training, c.states = src.Training, src.TrainingValues()
		return c.offerWeightsOnly(err)
	case c.options.Dialect.OptimizerForm != "":
		return errFormWithoutState
	case e.MasterWeights:
		return c.takeMasters(ctx)
	}
	return nil
}

func (c *Conversion) checkCarriable() error {
	src := c.source
	switch trainer := src.Format.Traits().Trainer; {
	case !src.HasTraining() || src.Optimizer == nil:
		return nil // Reading says why.
	case trainer == "":
		return fmt.Errorf("%s holds optimizer state, which moeckpt cannot carry out of the layout %s", src.Path, src.Layout)
	case c.target.Traits().Trainer != trainer:
		var able []string
		for _, layout := range layouts.All() {
			if layout.Traits().Trainer == trainer {
				able = append(able, layout.Name())
			}
		}
		return fmt.Errorf("%s cannot hold the optimizer state of %s, which goes only to these layouts: %s", c.target.Name(), src.Layout, strings.Join(able, " "))
	case c.options.Edits.ChangeWeights():
		return errEditWithState
	}
	return nil
}

// offerWeightsOnly adds to a refusal of the training state how to go on without it.
func (c *Conversion) offerWeightsOnly(err error) error {
	switch {
	case err == nil || errors.Is(err, context.Canceled):
		return err
	case c.options.Edits.WithOptimizer:
		return fmt.Errorf("%w; --weights-only in place of --with-optimizer takes the weights alone", err)
	}
	return fmt.Errorf("%w; --weights-only leaves the state behind", err)
}

// placeModel has the target lay the model out, and tells a refusal of the state from one of the weights.
func (c *Conversion) placeModel(target layouts.Target) (err error) {
	if target.Training = c.Training; c.Training == nil {
		c.Output, err = c.layOut(target)
		return err
	}
	if c.Output, err = c.layOut(target); err == nil || strings.Contains(err.Error(), "--weights-only") {
		return err
	}
	target.Training, target.Dialect.OptimizerForm = nil, ""
	if _, without := c.layOut(target); without == nil {
		return c.offerWeightsOnly(err)
	}
	return err
}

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
			if m.Values[name], err = plus(shard.RoundsTo(master, weight), offset); err != nil {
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

// plus adds an offset to a value, which is small if there is one.
func plus(v shard.Value, offset float32) (shard.Value, error) {
	if offset == 0 {
		return v, nil
	}
	block, err := shard.Load(v, tensor.F32)
	for i, x := range kernels.Floats(block) {
		binary.LittleEndian.PutUint32(block.Data[4*i:], math.Float32bits(x+offset))
	}
	return shard.Constant(block), err
}

// checkStateReplicas requires the copies of a state to agree. Unlike weights they are never synchronised,
// so kernels that are not deterministic can part them.
func (c *Conversion) checkStateReplicas(ctx context.Context, part run.Part) error {
	err := source.ReplicaCheck(ctx, c.states, c.options.Jobs)(part)
	if disagreement, ok := errors.AsType[*source.Disagreement](err); ok {
		return fmt.Errorf("in the optimizer's state, %w; --allow-lossy takes the first rank's copy", disagreement)
	}
	return err
}

// warnOfStateReplicas makes that check in advance if it may fail.
func (c *Conversion) warnOfStateReplicas(ctx context.Context) error {
	if !c.options.Edits.AllowLossy || c.options.DryRun {
		return nil
	}
	err := c.checkStateReplicas(ctx, run.Part{Count: 1})
	if disagreement, ok := errors.AsType[*source.Disagreement](err); ok {
		c.source.Warnf("in the optimizer's state, %v; wherever they do, the first rank's copy is taken", disagreement)
		return nil
	}
	return err
}

// addTraining adds the carried state to the values of a plan. Each master then proves, as it is
// written, that it belongs to its weight.
func addTraining(values shard.Values, t *model.Training) {
	maps.Copy(values, t.Values)
	for name, master := range values {
		if of, ok := strings.CutSuffix(name, model.Master.Of("")); ok && values[of] != nil {
			values[name] = shard.RoundsTo(master, values[of])
		}
	}
}

// rounding returns the type whose precision sets the output's weights apart from those that the source runs with.
func (c *Conversion) rounding() tensor.DType {
	if rounded := c.model.RoundedTo; rounded != 0 && (rounded != tensor.F16 || c.replacedDType == 0) || c.replacedDType == tensor.F32 {
		return rounded
	}
	return cmp.Or(c.replacedDType, c.model.RoundedTo)
}

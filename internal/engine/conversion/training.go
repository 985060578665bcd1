package conversion

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

var errFormWithoutState = errors.New("--optimizer-form needs optimizer state to write; give --with-optimizer, or reshard a checkpoint that has it")

var errEditWithState = errors.New("optimizer state cannot be carried through an edit, a cast or a quantisation, since it would no longer match the weights")

// carries reports whether the training state is asked for.
func (c *Conversion) carries() bool {
	e := c.options.Edits
	return e.WithOptimizer || c.options.Reshard && !e.WeightsOnly && c.source.HasTraining()
}

// alsoRefuseState adds to the error of a bad edit that even a good one would rule out the optimizer state.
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

// placeModel has the target lay the model out. If only the optimizer state is in the way, the error offers --weights-only.
func (c *Conversion) placeModel(target layouts.Target) (err error) {
	target.Training = c.Training
	c.Output, err = c.layOut(target)
	if err == nil || c.Training == nil || strings.Contains(err.Error(), "--weights-only") {
		return err
	}
	target.Training, target.Dialect.OptimizerForm = nil, ""
	if _, without := c.layOut(target); without == nil {
		return c.offerWeightsOnly(err)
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

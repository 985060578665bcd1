package source

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// HasTraining reports whether the checkpoint holds training state, readable or not.
func (c *Checkpoint) HasTraining() bool {
	return c.Optimizer != nil || slices.ContainsFunc(c.Omitted, func(o layouts.Omission) bool { return o.Optimizer })
}

// ReadTraining reads the headers of the training state, whose files then count as the checkpoint's.
func (c *Checkpoint) ReadTraining(ctx context.Context) (err error) {
	switch {
	case !c.HasTraining():
		return fmt.Errorf("%s holds no optimizer state", c.Path)
	case c.Optimizer == nil:
		return fmt.Errorf("%s holds optimizer state, which moeckpt does not read in the layout %s", c.Path, c.Layout)
	}
	if c.Training, err = c.Optimizer.Read(ctx); err != nil {
		return fmt.Errorf("the optimizer state of %s cannot be read: %w", c.Path, err)
	}
	seen := map[string]bool{}
	note := func(view tensor.View) {
		if name := view.File.Name(); !seen[name] {
			seen[name], c.trainingFiles = true, append(c.trainingFiles, view.File)
		}
	}
	for _, value := range c.TrainingValues() {
		for _, view := range shard.Views(value) {
			note(view)
		}
		for _, replica := range shard.Replicas(value) {
			note(replica.Copy)
		}
	}
	return nil
}

// TrainingValues returns the states that ReadTraining found, those of the padding rows included.
func (c *Checkpoint) TrainingValues() shard.Values {
	values := shard.Values{}
	if c.Training != nil {
		maps.Copy(values, c.Training.Values)
		maps.Copy(values, c.Training.Padding)
	}
	return values
}

// ReadTraining reads the state of both. Frameworks name their settings differently, so between two of
// them only the counters that both have are kept.
func (p Pair) ReadTraining(ctx context.Context) error {
	for _, c := range p {
		if err := c.ReadTraining(ctx); err != nil {
			return err
		}
	}
	if len(p) == 2 && p[0].Format.Traits().Trainer != p[1].Format.Traits().Trainer {
		for i, c := range p {
			maps.DeleteFunc(c.Training.Counters, func(name, _ string) bool { return p[1-i].Training.Counters[name] == "" })
		}
		p[1].Warnf("another framework saved it, so only these counters are compared: %s", strings.Join(slices.Sorted(maps.Keys(p[1].Training.Counters)), ", "))
	}
	return nil
}

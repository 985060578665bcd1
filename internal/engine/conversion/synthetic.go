package conversion

import (
	"fmt"

	"github.com/moeckpt/moeckpt/internal/engine/edit"
	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Synthetic plans the writing of a model that has no source, with target's training state if it has any.
func Synthetic(m *model.Model, layout layouts.Layout, target layouts.Target) (c *Conversion, err error) {
	c = &Conversion{
		Training: target.Training, target: layout, model: &edit.Result{Model: m, Base: m.Config},
		source: &source.Checkpoint{Checkpoint: &layouts.Checkpoint{Model: m}, BaseConfig: m.Config},
	}
	switch traits := layout.Traits(); {
	case traits.Plain:
		return nil, fmt.Errorf("synth does not write rule files' layouts; write hf, and convert that to %s", layout.Name())
	case c.Training == nil && target.Dialect.OptimizerForm != "":
		return nil, errFormWithoutState
	case c.Training != nil && traits.Trainer == "":
		return nil, fmt.Errorf("%s holds no optimizer state; use --to megatron-dist or --to megatron", layout.Name())
	}
	if err := checkGrid(target.Grid); err != nil {
		return nil, err
	}
	if c.Output, err = c.layOut(target); err != nil {
		return nil, err
	}
	// A weight that the layout stores in a form of its own is trained in that form.
	for name, stored := range c.Output.Extra {
		if master := model.Master.Of(name); c.Training != nil && c.Training.Values[master] != nil {
			c.Training.Values[master] = shard.Cast(stored, tensor.F32)
		}
	}
	return c, c.makePlan()
}

// Manifest returns the output's moeckpt.json, less its files.
func (c *Conversion) Manifest() manifest.Manifest { return c.manifest }

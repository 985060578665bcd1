package conversion

import (
	"fmt"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// An mtpLimiter is a layout whose framework cannot build every multi-token-prediction (MTP) layer.
type mtpLimiter interface {
	// MTPObstacle says why it has no place for those of an architecture, or returns "".
	MTPObstacle(spec *model.Spec, target layouts.Target) string
}

// MTPObstacle says why a layout has no place for an architecture's MTP layers, or returns "".
func MTPObstacle(layout layouts.Layout, spec *model.Spec, target layouts.Target) string {
	if limiter, ok := layout.(mtpLimiter); ok && spec != nil && len(spec.MTP) > 0 {
		return limiter.MTPObstacle(spec, target)
	}
	return ""
}

// layOut has the target place the model. MTP layers for which it has no place go to the side file.
func (c *Conversion) layOut(target layouts.Target) (out *layouts.Output, err error) {
	m := c.model.Model
	why := MTPObstacle(c.target, m.Spec, target)
	if why == "" {
		return c.target.Place(m, target)
	}
	norm := model.Param{Role: model.MTPHiddenNorm, Layer: len(m.Spec.Layers)}.String()
	if t := target.Training; t != nil && t.Values[model.ExpAvg.Of(norm)] != nil {
		return nil, fmt.Errorf("%s has no place for the optimizer state of the MTP layers: %s", c.target.Name(), why)
	}
	if m, c.mtpAside, err = m.SplitMTP(); err != nil {
		return nil, fmt.Errorf("%s cannot hold this model: %s", c.target.Name(), why)
	}
	if out, err = c.target.Place(m, target); err == nil {
		out.Warnings = append(out.Warnings, "the MTP layers wait in a side file, are not trained, and return on export: "+why)
	}
	return out, err
}

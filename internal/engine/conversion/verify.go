package conversion

import (
	"context"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/verify"
)

// Verify compares the staged output in dir with the source, with the edits that were asked for.
// The report calls the output dst.
func (c *Conversion) Verify(ctx context.Context, dir, dst string, o verify.Options) (*verify.Report, error) {
	output, err := source.OpenAsStored(ctx, dir, source.Options{}, c.target.Traits().Plain)
	if err != nil {
		return nil, fmt.Errorf("the output cannot be read back: %w", err)
	}
	defer output.Close()
	a, b := c.source.Subject(), output.Subject()
	a.Edited, b.Name = c.model.Model, dst
	if merged := c.model.Merged; merged != nil { // The source's own ranks compute without the adapters.
		a.Model, a.Ranks, a.Modules, a.StateDict = merged, nil, nil, nil
		if merged.Spec != nil {
			a.Ranks = hf.RanksOf(merged)
		}
	}
	if c.Training != nil {
		if err := output.ReadTraining(ctx); err != nil {
			return nil, fmt.Errorf("the output cannot be read back: %w", err)
		}
		a.Training, b.Training = c.Training, output.Training
	}
	if c.target.Traits().Plain {
		a.Model, a.Ranks = c.model.Model, nil
	}
	o.Cast, o.AllowRerouting = c.rounding(), len(c.model.Lossy) > 0 || c.Output.Lossy
	if c.model.Unrounded != nil { // To encode again would repeat any fault of the encoder.
		a.Edited, o.Quantized = c.model.Unrounded, true
	}
	return verify.Run(ctx, a, b, o)
}

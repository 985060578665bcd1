package conversion

import (
	"context"
	"errors"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/shard/run"
)

// checkStateReplicas requires the copies of a state to agree. Unlike weights they are never synchronised,
// so they can drift apart under kernels that are not deterministic.
func (c *Conversion) checkStateReplicas(ctx context.Context, part run.Part) error {
	err := source.ReplicaCheck(ctx, c.states, c.options.Jobs)(part)
	if disagreement, ok := errors.AsType[*source.Disagreement](err); ok {
		return fmt.Errorf("in the optimizer's state, %w; --allow-lossy takes the first rank's copy", disagreement)
	}
	return err
}

// warnOfStateReplicas makes that check before writing under --allow-lossy, which turns its failure into a warning.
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

package moeckpt

import (
	"context"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/shard/run"
)

// Check compares an output of moeckpt with the sizes and checksums that its moeckpt.json records.
// It finds a flipped bit or a missing file after a copy. progress may be nil.
func Check(ctx context.Context, dir string, progress Progress) (*run.Checked, error) {
	dir, err := source.Locate(dir)
	if err != nil {
		return nil, err
	}
	return run.Check(ctx, dir, progress.of("checking"))
}

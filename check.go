package moeckpt

import (
	"context"
	"fmt"

	"github.com/moeckpt/moeckpt/shard/run"
)

// Check compares an output of moeckpt with the sizes and checksums that its moeckpt.json records.
// It finds a flipped bit or a missing file after a copy. progress may be nil.
func Check(ctx context.Context, dir string, progress Progress) (*run.Checked, error) {
	if run.Unfinished(dir) {
		return nil, errUnfinished(dir)
	}
	return run.Check(ctx, dir, progress.of("checking"))
}

func errUnfinished(path string) error {
	return fmt.Errorf("%s is an unfinished output of moeckpt; repeat its conversion with --resume", path)
}

// Package workers runs a loop on a bounded number of goroutines.
package workers

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"github.com/moeckpt/moeckpt/internal/crash"
)

// Each calls do(0) to do(n-1), at most limit at a time. It starts no more once a call has failed or
// ctx has ended. Calls start in order and the first failure in that order is returned, so the error
// does not depend on timing.
func Each(ctx context.Context, limit, n int, do func(i int) error) error {
	errs := make([]error, n)
	var next atomic.Int64
	var failed atomic.Bool
	var group sync.WaitGroup
	for range min(max(limit, 1), n) {
		group.Go(func() {
			defer crash.Catch()
			for !failed.Load() && ctx.Err() == nil {
				i := int(next.Add(1)) - 1
				if i >= n {
					return
				}
				if errs[i] = do(i); errs[i] != nil {
					failed.Store(true)
				}
			}
		})
	}
	group.Wait()
	return cmp.Or(cmp.Or(errs...), ctx.Err())
}

// Collect is Each for calls that have a result. It returns the results in order, or none with an error.
func Collect[R any](ctx context.Context, limit, n int, do func(i int) (R, error)) ([]R, error) {
	results := make([]R, n)
	err := Each(ctx, limit, n, func(i int) (err error) {
		results[i], err = do(i)
		return err
	})
	if err != nil {
		return nil, err
	}
	return results, nil
}

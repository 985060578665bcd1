package workers_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/moeckpt/moeckpt/internal/workers"
)

func TestEachRunsAllWithinTheLimit(t *testing.T) {
	var running, sum atomic.Int64
	err := workers.Each(t.Context(), 3, 100, func(i int) error {
		defer running.Add(-1)
		if n := running.Add(1); n > 3 {
			return fmt.Errorf("%d at once", n)
		}
		runtime.Gosched()
		sum.Add(int64(i) + 1)
		return nil
	})
	if err != nil || sum.Load() != 5050 {
		t.Errorf("sum %d, error %v", sum.Load(), err)
	}
}

func TestEachStopsAndReturnsTheFirstErrorInOrder(t *testing.T) {
	var calls atomic.Int64
	secondHasFailed := make(chan struct{})
	err := workers.Each(t.Context(), 2, 100, func(i int) error {
		if calls.Add(1); i == 0 {
			<-secondHasFailed
		} else {
			defer close(secondHasFailed)
		}
		return fmt.Errorf("call %d", i)
	})
	if fmt.Sprint(err) != "call 0" || calls.Load() != 2 {
		t.Errorf("%d calls, error %v", calls.Load(), err)
	}
}

func TestEachStopsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	calls := 0
	err := workers.Each(ctx, 1, 100, func(int) error {
		calls++
		cancel()
		return nil
	})
	if !errors.Is(err, context.Canceled) || calls != 1 {
		t.Errorf("%d calls, error %v", calls, err)
	}
}

func TestCollectKeepsTheOrder(t *testing.T) {
	squares, err := workers.Collect(t.Context(), 3, 5, func(i int) (int, error) { return i * i, nil })
	if want := []int{0, 1, 4, 9, 16}; err != nil || !slices.Equal(squares, want) {
		t.Errorf("got %v and %v, want %v", squares, err, want)
	}
	if squares, err := workers.Collect(t.Context(), 3, 5, func(int) (int, error) { return 1, errors.ErrUnsupported }); squares != nil || err == nil {
		t.Errorf("a failure gave %v and %v", squares, err)
	}
}

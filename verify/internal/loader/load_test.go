package loader_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/loader"
)

// slowZeros is a file that takes a second for each read, and notes when each began.
type slowZeros struct {
	mu    sync.Mutex
	reads []time.Time
}

func (f *slowZeros) Name() string { return "zeros" }
func (f *slowZeros) Size() int64  { return 1 << 30 }

func (f *slowZeros) ReadAt(p []byte, _ int64) (int, error) {
	f.mu.Lock()
	f.reads = append(f.reads, time.Now())
	f.mu.Unlock()
	time.Sleep(time.Second)
	clear(p)
	return len(p), nil
}

func TestBothSidesAreReadAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := loader.New(t.Context(), cpu.New(1), 1<<30, 1)
		defer l.Close()
		info := tensor.Info{Name: "w", DType: tensor.BF16, Shape: tensor.Shape{8, kernels.FillBytes / 4}} // a read for each row
		files := []*slowZeros{{}, {}}
		var pieces []*loader.Piece
		for side, f := range files {
			stored := shard.StoredView(tensor.View{Info: info, File: f, Strides: info.Shape.Strides()})
			pieces = append(pieces, l.Plan(side, ranksOf(stored), make([]uint64, 1))...)
		}
		l.Start(nil)
		for _, p := range pieces {
			l.Use(p, func(kernels.Weights) {})
		}
		must.OK(t, l.Err())
		if a, b := files[0].reads, files[1].reads; !b[0].Before(a[len(a)-1]) {
			t.Errorf("B was first read after all %d reads of A", len(a))
		}
	})
}

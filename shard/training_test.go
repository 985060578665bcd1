package shard_test

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func TestFlattenCutsAnywhere(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	shape := tensor.Shape{3, 5, 4}
	values := shard.Values{"a": shard.Constant(tensor.BlockOf(randomBytes(r, tensor.Shape{60}, 0, 255).Data, tensor.U8, shape))}
	e := shard.Interleave(1, shard.Transpose(shard.Param("a", shape)), shard.Zeros(tensor.Shape{3, 4, 5}))
	want := must.Get(shard.Load(must.Get(shard.Compose(e, values)), tensor.U8)).Data
	for range 300 {
		start := r.IntN(len(want))
		size := 1 + r.IntN(len(want)-start)
		cut := must.Get(shard.Compose(shard.Slice(shard.Flatten(e), 0, start, size), values))
		if got := must.Get(shard.Load(cut, tensor.U8)).Data; !bytes.Equal(got, want[start:start+size]) {
			t.Fatalf("%d elements from %d: got %v, want %v", size, start, got, want[start:start+size])
		}
	}
}

func TestRoundingIsProvedWithoutASecondRead(t *testing.T) {
	shape := tensor.Shape{700, 512}
	masters := must.Get(shard.Load(randomFloats(rand.New(rand.NewPCG(5, 6)), shape), tensor.F32))
	weights := tensor.NewBlock(tensor.BF16, shape)
	must.OK(t, kernels.Copy(weights, masters))
	run := func(wanted func(file int) bool) (weightBytes int, err error) {
		view := viewOf("w", tensor.BF16, shape, weights.Data)
		counted := &countedFile{File: view.File}
		view.File = counted
		weight := shard.StoredView(view)
		values := shard.Values{"weight": weight, "master": shard.RoundsTo(shard.StoredView(viewOf("m", tensor.F32, shape, masters.Data)), weight)}
		var files []shard.File
		for _, name := range []string{"weight", "master"} {
			files = append(files, must.Get(values.File(name, []shard.Placement{{Name: name, Expr: shard.Param(name, shape)}}, bareImage)))
		}
		plan := must.Get(shard.NewPlan(values, files))
		mover := plan.NewMover(func(int, int, int64, []byte) error { return nil }, nil)
		for _, job := range plan.Jobs(wanted, 1<<20) {
			if err := mover.Run(t.Context(), job); err != nil {
				return 0, err
			}
		}
		return counted.bytes, nil
	}
	both, masterOnly := func(int) bool { return true }, func(file int) bool { return file == 1 }
	if read := must.Get(run(both)); read != len(weights.Data) {
		t.Errorf("read %d bytes of weights, want %d", read, len(weights.Data))
	}
	weights.Data[(650*512+7)*2] ^= 1
	for _, wanted := range []func(int) bool{both, masterOnly} {
		if _, err := run(wanted); err == nil || !strings.Contains(err.Error(), "master: at [650 7]") {
			t.Errorf("got %v", err)
		}
	}
}

type countedFile struct {
	tensor.File
	bytes int
}

func (f *countedFile) ReadAt(data []byte, offset int64) (int, error) {
	f.bytes += len(data)
	return f.File.ReadAt(data, offset)
}

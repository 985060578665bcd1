package verify_test

import (
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// counting returns a Weight whose elements are their own offsets.
func counting(shape ...int) verify.Weight {
	values := make([]float32, tensor.Shape(shape).Elements())
	for i := range values {
		values[i] = float32(i)
	}
	return verify.FromValue(shard.Constant(kernels.FloatBlock(values, shape)))
}

func TestWeightOperations(t *testing.T) {
	w := counting(2, 3, 4)
	for name, c := range map[string]struct {
		got   verify.Weight
		shape tensor.Shape
		want  []float32
	}{
		"select":    {w.Select(1, 2), tensor.Shape{2, 4}, []float32{8, 9, 10, 11, 20, 21, 22, 23}},
		"chunk":     {w.Select(0, 1).Chunk(1, 1, 2), tensor.Shape{3, 2}, []float32{14, 15, 18, 19, 22, 23}},
		"transpose": {w.Transpose().Select(0, 0).Narrow(0, 1, 2), tensor.Shape{2, 3}, []float32{1, 5, 9, 2, 6, 10}},
		"step":      {w.Step(2, 1, 2).Select(0, 1).Transpose().Narrow(0, 1, 1), tensor.Shape{1, 3}, []float32{15, 19, 23}},
		"join":      {verify.Join(1, counting(2, 2), counting(2, 3)).Narrow(1, 1, 2), tensor.Shape{2, 2}, []float32{1, 0, 3, 3}},
	} {
		block, err := shard.Load(c.got, tensor.F32)
		must.OK(t, err)
		if got := kernels.Floats(block); !block.Shape.Equal(c.shape) || !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v %v, want %v %v", name, block.Shape, got, c.shape, c.want)
		}
	}
}

func TestWeightErrorsStickAndAbsenceStays(t *testing.T) {
	w := counting(2, 3)
	for want, bad := range map[string]verify.Weight{
		"range 2:4":         w.Narrow(1, 2, 2),
		"no axis 2":         w.Select(2, 0),
		"no axis 1":         counting(3).Transpose(),
		"does not divide":   w.Chunk(1, 0, 2),
		"in every 2":        w.Step(1, 0, 2),
		"cannot be joined":  verify.Join(0, w, w.Transpose()),
		"missing on others": verify.Join(0, verify.Weight{}, w),
	} {
		must.Fail(t, verify.Join(0, bad.Narrow(0, 0, 1).Transpose(), w).Err(), want)
	}
	var absent verify.Weight
	if got := verify.Join(0, absent.Chunk(0, 1, 2).Step(0, 0, 2), absent.Select(0, 3).Transpose()); !got.Absent() {
		t.Errorf("got %v, %v", got, got.Err())
	}
}

package shard_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func randomFloats(r *rand.Rand, shape tensor.Shape) shard.Value {
	values := make([]float32, shape.Elements())
	for i := range values {
		values[i] = float32(r.NormFloat64())
	}
	return shard.StoredView(viewOf("w", tensor.F32, shape, kernels.FloatBlock(values, shape).Data))
}

func randomBytes(r *rand.Rand, shape tensor.Shape, least, most int) tensor.Block {
	block := tensor.NewBlock(tensor.U8, shape)
	for i := range block.Data {
		block.Data[i] = byte(least + r.IntN(most-least+1))
	}
	return block
}

// Any box of a derived value, however it cuts the blocks, must match one call of the kernel on the whole.
func TestDerivedValuesByBox(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	shape, block := tensor.Shape{37, 96}, [2]int{8, 20}
	source := randomFloats(r, shape)

	codes, scales := tensor.NewBlock(tensor.F8E4M3, shape), tensor.NewBlock(tensor.F32, tensor.Shape{5, 5})
	decoded, unpacked := tensor.NewBlock(tensor.BF16, shape), tensor.NewBlock(tensor.BF16, shape)
	nibbles, exponents := randomBytes(r, tensor.Shape{37, 48}, 0, 255), randomBytes(r, tensor.Shape{37, 3}, 120, 130)
	for _, err := range []error{
		kernels.EncodeFP8(codes, scales, must.Get(shard.Load(source, tensor.F32)), block),
		kernels.DecodeFP8(decoded, codes, scales, block, [2]int{}),
		kernels.DecodeMXFP4(unpacked, nibbles, exponents),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	lazyCodes, lazyScales := shard.EncodeFP8(source, block)
	for name, c := range map[string]struct {
		value shard.Value
		want  tensor.Block
	}{
		"codes":  {lazyCodes, codes},
		"scales": {lazyScales, scales},
		"fp8":    {must.Get(shard.DecodeFP8(lazyCodes, lazyScales, block)), decoded},
		"mxfp4":  {must.Get(shard.DecodeMXFP4(shard.Constant(nibbles), shard.Constant(exponents))), unpacked},
		"cast":   {shard.Cast(source, tensor.BF16), must.Get(shard.Load(source, tensor.BF16))},
	} {
		for range 100 {
			box := tensor.Whole(c.want.Shape)
			for axis, size := range c.want.Shape {
				start := r.IntN(size)
				box = box.With(axis, start, 1+r.IntN(size-start))
			}
			got := tensor.NewBlock(tensor.F32, box.Size)
			if r.IntN(2) == 0 {
				got.Strides = []int{1, box.Size[0]}
			}
			if err := c.value.Read(box, got); err != nil || !slices.Equal(kernels.Floats(got), kernels.Floats(c.want.Slice(box))) {
				t.Fatalf("%s: box %v is wrong: %v", name, box, err)
			}
		}
	}
}

func TestCastRoundsEvenWhenStoredWider(t *testing.T) {
	shape := tensor.Shape{3, 5}
	source := randomFloats(rand.New(rand.NewPCG(3, 4)), shape)
	want := kernels.Floats(must.Get(shard.Load(source, tensor.BF16)))
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F32} {
		placements := []shard.Placement{{Name: "a", Expr: shard.Param("w", shape), DType: dtype}}
		outputs, _ := execute(t, shard.Values{"w": shard.Cast(source, tensor.BF16)}, placements, 1<<20)
		if got := kernels.Floats(tensor.BlockOf(outputs[0], dtype, shape)); !slices.Equal(got, want) {
			t.Errorf("stored as %v: got %v, want %v", dtype, got, want)
		}
	}
}

func TestCompareAcrossTypes(t *testing.T) {
	shape := tensor.Shape{3, 5}
	exact := randomFloats(rand.New(rand.NewPCG(5, 6)), shape)
	rounded := shard.Cast(exact, tensor.BF16)
	if d := must.Get(shard.Compare(rounded, shard.Cast(rounded, tensor.F32), tensor.Whole(shape))); d.Count != 0 {
		t.Errorf("widening changed %d values", d.Count)
	}
	if d := must.Get(shard.Compare(rounded, exact, tensor.Whole(shape))); d.Count != 15 || d.MaxAbs <= 0 || d.MaxAbs > 0.02 {
		t.Errorf("rounding gave %+v", d)
	}
}

// gpt-oss stores the gate and up rows of an expert in turn.
func TestInterleavedMXFP4PassesOnce(t *testing.T) {
	r := rand.New(rand.NewPCG(7, 8))
	const rows, groups = 300, 45
	shape := tensor.Shape{rows, 32 * groups}
	codes, scales := randomBytes(r, tensor.Shape{2 * rows, 16 * groups}, 0, 255), randomBytes(r, tensor.Shape{2 * rows, groups}, 120, 130)
	whole := tensor.NewBlock(tensor.BF16, tensor.Shape{2 * rows, shape[1]})
	if err := kernels.DecodeMXFP4(whole, codes, scales); err != nil {
		t.Fatal(err)
	}
	// alternate returns every other row of a block, stored as two chunks.
	alternate := func(view tensor.View, first int) shard.Value {
		view.Offset, view.Shape, view.Strides = int64(first*view.Shape[1]), tensor.Shape{rows, view.Shape[1]}, []int{2 * view.Shape[1], 1}
		top, bottom := tensor.Whole(view.Shape).With(0, 0, 7), tensor.Whole(view.Shape).With(0, 7, rows-7)
		return must.Get(shard.NewStored(view.Shape, []shard.Chunk{{Box: top, View: view.Slice(top)}, {Box: bottom, View: view.Slice(bottom)}}))
	}
	gate, up := shard.Param("gate", shape), shard.Param("up", shape)
	for name, exprs := range map[string][]shard.Expr{
		"transposed": {shard.Transpose(shard.Interleave(0, gate, up))},
		"columns":    {shard.Split(gate, 1, 0, 2), shard.Split(gate, 1, 1, 2), shard.Transpose(up)},
		"stacked":    {shard.Concat(0, gate, up)},
	} {
		for _, bandBytes := range []int{100_000, 16 << 20} {
			codesView, scalesView := viewOf("codes", tensor.U8, codes.Shape, codes.Data), viewOf("scales", tensor.U8, scales.Shape, scales.Data)
			values, plain := shard.Values{}, shard.Values{}
			for i, name := range []string{"gate", "up"} {
				values[name] = must.Get(shard.DecodeMXFP4(alternate(codesView, i), alternate(scalesView, i)))
				plain[name] = shard.Constant(tensor.Block{Data: whole.Data[2*i*shape[1]:], DType: tensor.BF16, Shape: shape, Strides: []int{2 * shape[1], 1}})
			}
			var placements []shard.Placement
			for i, e := range exprs {
				placements = append(placements, shard.Placement{Name: fmt.Sprint(i), Expr: e})
			}
			outputs, _ := execute(t, values, placements, bandBytes)
			for i, e := range exprs {
				if !bytes.Equal(outputs[i], must.Get(shard.Load(must.Get(shard.Compose(e, plain)), tensor.BF16)).Data) {
					t.Errorf("%s in bands of %d: tensor %d is wrong", name, bandBytes, i)
				}
			}
			if file := codesView.File.(*memoryFile); bandBytes > len(whole.Data) && (file.read != len(codes.Data) || file.calls > 8) {
				t.Errorf("%s: %d bytes of %d in %d reads", name, file.read, len(codes.Data), file.calls)
			}
		}
	}
}

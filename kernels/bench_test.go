package kernels

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// workload is one call of a kernel, of a size that conversions make.
type workload struct {
	name    string
	written int // bytes
	run     func() error
}

// weights returns a matrix of valid values of one size, so that no slow path is taken.
func weights(dtype tensor.DType, rows, cols int) tensor.Block {
	b := tensor.NewBlock(dtype, tensor.Shape{rows, cols})
	_, _ = rand.NewChaCha8([32]byte{}).Read(b.Data) // It cannot fail.
	for i := dtype.Size() - 1; i < len(b.Data); i += dtype.Size() {
		b.Data[i] = b.Data[i]&0x81 | 0x3c
	}
	return b
}

func transposedBlock(b tensor.Block) tensor.Block {
	b.Shape, b.Strides = tensor.Shape{b.Shape[1], b.Shape[0]}, []int{b.Strides[1], b.Strides[0]}
	return b
}

func evenColumns(b tensor.Block) tensor.Block {
	b.Shape, b.Strides = tensor.Shape{b.Shape[0], b.Shape[1] / 2}, []int{b.Strides[0], 2}
	return b
}

// windows copies one window of src's rows after another into dst.
func windows(name string, dst, src tensor.Block) workload {
	var parts []tensor.Block
	for row := 0; row+dst.Shape[0] <= src.Shape[0]; row += dst.Shape[0] {
		parts = append(parts, src.Slice(tensor.Whole(src.Shape).With(0, row, dst.Shape[0])))
	}
	next := 0
	return workload{name, dst.Shape.Elements() * dst.DType.Size(), func() error {
		next++
		return Copy(dst, parts[next%len(parts)])
	}}
}

func workloads() []workload {
	const bf16, f32, fp8 = tensor.BF16, tensor.F32, tensor.F8E4M3
	window, source, band := weights(bf16, 128, 2048), weights(bf16, 128, 2048), transposedBlock(weights(bf16, 5120, 2048))
	codes, scales := weights(fp8, 128, 2048), weights(f32, 1, 16)
	nibbles, exponents := weights(tensor.U8, 128, 1024), weights(tensor.U8, 128, 64)
	interleaved := transposedBlock(evenColumns(weights(bf16, 2048, 256)))
	all := []workload{
		{"memmove", len(window.Data), func() error { copy(window.Data, source.Data); return nil }},
		windows("rows", window, source),
		windows("tiny", weights(bf16, 4, 8), transposedBlock(weights(bf16, 8, 4))),
		windows("cast/F32-BF16", window, weights(f32, 128, 2048)),
		windows("cast/BF16-F16", weights(tensor.F16, 128, 2048), source),
		windows("cast/BF16-F32", weights(f32, 64, 2048), source),
		windows("gather", window, evenColumns(weights(bf16, 128, 4096))),
		windows("scatter", evenColumns(weights(bf16, 64, 4096)), source),
		windows("transpose/expert", window, transposedBlock(weights(bf16, 2048, 768))),
		windows("transpose/8-bit", weights(fp8, 256, 2048), transposedBlock(weights(fp8, 2048, 768))),
		windows("transpose/32-bit", weights(f32, 64, 2048), transposedBlock(weights(f32, 2048, 768))),
		windows("transpose/cast", window, transposedBlock(weights(f32, 2048, 768))),
		windows("transpose/gather", weights(bf16, 96, 2880), transposedBlock(evenColumns(weights(bf16, 2880, 5760)))),
		windows("transpose/scatter", evenColumns(weights(bf16, 48, 5760)), transposedBlock(weights(bf16, 2880, 2880))),
		{"decode/FP8", len(window.Data), func() error { return DecodeFP8(window, codes, scales, [2]int{128, 128}, [2]int{}) }},
		{"decode/MXFP4", len(window.Data), func() error { return DecodeMXFP4(window, nibbles, exponents) }},
		{"decode/MXFP4-interleaved", len(window.Data), func() error { return DecodeMXFP4(interleaved, nibbles, exponents) }},
		{"encode/FP8", len(codes.Data), func() error { return EncodeFP8(codes, scales, source, [2]int{128, 128}) }},
	}
	for _, rows := range []int{32, 256} {
		all = append(all, windows(fmt.Sprint("transpose/band-", rows), weights(bf16, rows, 5120), band))
	}
	return all
}

// BenchmarkKernels reports bytes written per second on one core. The first result is the baseline.
func BenchmarkKernels(b *testing.B) {
	for _, w := range workloads() {
		b.Run(w.name, func(b *testing.B) {
			b.SetBytes(int64(w.written))
			for b.Loop() {
				must.OK(b, w.run())
			}
		})
	}
}

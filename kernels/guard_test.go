//go:build unix

package kernels

import (
	"os"
	"runtime/debug"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// fence returns a function that moves a block to the very end of some mapped memory.
func fence(t *testing.T) func(tensor.Block) tensor.Block {
	const size = 4 << 20
	memory, err := unix.Mmap(-1, 0, size+os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, unix.Munmap(memory)) })
	must.OK(t, unix.Mprotect(memory[size:], unix.PROT_NONE))
	return func(b tensor.Block) tensor.Block {
		end := memory[size-len(b.Data) : size : size]
		copy(end, b.Data)
		b.Data = end
		return b
	}
}

// Assembly has no bounds checks, and a read past the end changes no result, so only a fault shows it.
func TestKernelsStayInsideTheirMemory(t *testing.T) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	r, first, second, third := seeded(), fence(t), fence(t), fence(t)
	for range 400 {
		rows, groups := pick(r, 1, 8, 32, 33, 64), pick(r, 1, 2, 4)
		block := func(dtype tensor.DType, cols int) tensor.Block { return tame(scattered(r, dtype, rows, cols)) }
		float := func() tensor.Block { return block(pick(r, tensor.BF16, tensor.F16, tensor.F32), 32*groups) }
		values, codes, scales := first(float()), second(block(tensor.F8E4M3, 32*groups)), third(block(tensor.F32, groups))
		must.OK(t, EncodeFP8(codes, scales, values, [2]int{1, 32}))
		must.OK(t, DecodeFP8(values, codes, scales, [2]int{1, 32}, [2]int{}))
		must.OK(t, Copy(third(block(tensor.F8E4M3, 32*groups)), codes))
		must.OK(t, Copy(values, second(float())))
		must.OK(t, DecodeMXFP4(values, second(block(tensor.U8, 16*groups)), third(tensor.NewBlock(tensor.U8, scales.Shape))))
	}
}

package cuda

import (
	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// gemm is a matrix product kernel, with the figures that its source fixes.
type gemm struct {
	kernel
	height, width int // of a block's tile
	threads       int
	parts         int // bf16 values that stand for one activation; 0 if it reads float32
	sharedBytes   int
}

var (
	gemmFloat = gemm{kernel: kernel{"gemm_float", "gemmFloat"}, height: 64, width: 64, threads: 256}
	gemmHiLo  = tensorGemm(kernel{"gemm_hilo", "gemmHiLo"}, 64, 2)
	gemmShort = tensorGemm(kernel{"gemm_bf16", "gemmShort"}, 64, 1)
	gemmTall  = tensorGemm(kernel{"gemm_bf16", "gemmTall"}, 128, 1)
)

// tensorGemm describes an instance of TensorGemm in src/gemm_tensor.cuh.
func tensorGemm(k kernel, height, parts int) gemm {
	const width, rowBytes, stages = 128, 128, 3
	return gemm{k, height, width, 128, parts, stages * (parts*height + width) * rowBytes}
}

// maxSharedBytes returns the shared memory that k must be granted, or 0 if the default will do.
func maxSharedBytes(k kernel) int {
	for _, g := range []gemm{gemmHiLo, gemmShort, gemmTall} {
		if g.kernel == k {
			return g.sharedBytes
		}
	}
	return 0
}

func (d *Device) chooseGemm(rows int, w kernels.Weights) gemm {
	switch {
	case w.DType != tensor.BF16 || w.In == 0 || w.In%8 != 0:
		return gemmFloat
	case !d.plainBF16:
		return gemmHiLo
	case rows <= gemmShort.height*w.Count || w.Out <= gemmTall.width:
		return gemmShort
	default:
		return gemmTall
	}
}

// grid has the most blocks that any division of the rows among w's matrices can need.
func (g gemm) grid(rows int, w kernels.Weights) grid {
	bands := min(rows, (rows+w.Count*(g.height-1))/g.height)
	return grid{x: bands * arith.CeilDiv(w.Out, g.width), y: 1, threads: g.threads, sharedBytes: g.sharedBytes}
}

// Linear implements kernels.Device.
func (d *Device) Linear(dst, x kernels.Matrix, w kernels.Weights, opt kernels.LinearOptions) {
	d.GroupedLinear(dst, x, w, kernels.Matrix{}, opt)
}

// GroupedLinear implements kernels.Device.
func (d *Device) GroupedLinear(dst, x kernels.Matrix, w kernels.Weights, offsets kernels.Matrix, opt kernels.LinearOptions) {
	g := d.chooseGemm(x.Rows, w)
	rest := []any{offsets, opt.Bias, d.filled(w).address, x.Rows, w.Count, w.Out, w.In, opt.Accumulate}
	if g.parts == 0 {
		d.launch(g.kernel, g.grid(x.Rows, w), append(append([]any{dst, x}, rest...), int(w.DType))...)
		return
	}
	parts := d.newBlock(x.Rows * g.parts * w.In * tensor.BF16.Size())
	defer d.freeBlock(parts)
	d.launch(kernel{g.module, "split"}, perRow(x), parts.address, x, offsets, x.Rows, w.Count, w.In, g.parts)
	d.launch(g.kernel, g.grid(x.Rows, w), append([]any{dst, parts.address, g.parts * w.In}, rest...)...)
}

package cuda

import "github.com/moeckpt/moeckpt/kernels"

var _ kernels.Scanner = (*Device)(nil)

// Convolve implements kernels.Scanner.
func (d *Device) Convolve(dst, x, weight, bias kernels.Matrix, length int) {
	d.launch(kernel{"scan", "convolve"}, perRow(dst), dst, x, weight, bias, dst.Cols, weight.Cols, length)
}

// Scan implements kernels.Scanner.
func (d *Device) Scan(dst kernels.Heads, r kernels.Recurrence) {
	const floatBytes = 4
	g := grid{x: dst.Rows / max(r.Length, 1) * dst.Width, y: dst.Count, threads: warp, sharedBytes: r.K.Width * floatBytes}
	d.launch(kernel{"scan", "scan"}, g, dst, r.Q, r.K, r.V, r.Step, r.Beta, r.StepBias, r.LogRate, r.Skip,
		r.V.Count/max(r.K.Count, 1), r.K.Width, r.V.Width, r.Length)
}

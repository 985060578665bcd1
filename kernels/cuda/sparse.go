package cuda

import "github.com/moeckpt/moeckpt/kernels"

var _ kernels.SparseDevice = (*Device)(nil)

// AttendChosen implements kernels.SparseDevice.
func (d *Device) AttendChosen(dst kernels.Heads, a kernels.Attention, chosen kernels.Matrix) {
	d.launch(kernel{"sparse", "attendChosen"}, perHead(dst), dst, a.Q, a.K, a.V, a.SharedKey, a.Sinks, chosen,
		a.Q.Count/max(a.K.Count, 1), a.K.Width, a.Q.Width-a.K.Width, a.V.Width, chosen.Cols, a.K.Rows, a.Scale)
}

// IndexScores implements kernels.SparseDevice.
func (d *Device) IndexScores(dst kernels.Matrix, q kernels.Heads, keys, weights kernels.Matrix, length int) {
	d.launch(kernel{"sparse", "indexScores"}, perRow(dst), dst, q, keys, weights, dst.Cols, q.Count, q.Width, length)
}

// BestKeys implements kernels.SparseDevice.
func (d *Device) BestKeys(dst, scores kernels.Matrix, length, pool int) {
	d.launch(kernel{"routing", "bestKeys"}, perHead(dst.Heads(1, dst.Cols)), dst, scores, dst.Cols, scores.Cols, length, pool)
}

// Pool implements kernels.SparseDevice.
func (d *Device) Pool(dst, values, gates, bias, chosen kernels.Matrix) {
	d.launch(kernel{"sparse", "pool"}, perRow(dst), dst, values, gates, bias, chosen, dst.Cols, chosen.Cols, values.Rows)
}

// LayerNorm implements kernels.SparseDevice.
func (d *Device) LayerNorm(x, weight, bias kernels.Matrix, eps float32) {
	d.launch(kernel{"sparse", "layerNorm"}, perHead(x.Heads(1, x.Cols)), x, weight, bias, x.Cols, eps)
}

// Connect implements kernels.SparseDevice.
func (d *Device) Connect(x kernels.Matrix, c kernels.Connection) {
	d.launch(kernel{"sparse", "connect"}, perHead(x.Heads(1, x.Cols)), x, c.Scales, c.Bias, x.Cols, c.Streams, c.Iterations, c.Eps)
}

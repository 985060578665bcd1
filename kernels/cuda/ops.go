package cuda

import "github.com/moeckpt/moeckpt/kernels"

// Route implements kernels.Device.
func (d *Device) Route(dst kernels.Routing, logits kernels.Matrix, r kernels.Router) {
	const keyBytes = 8
	g := perRow(logits)
	g.threads, g.sharedBytes = warp, max(r.Groups, 0)*keyBytes
	d.launch(kernel{"routing", "route"}, g, dst.Scores, dst.Experts, dst.Weights, logits, r.SelectionBias,
		logits.Cols, dst.Experts.Cols, r.Sigmoid, r.SqrtSoftplus, r.ChooseFirst, r.Groups, r.TopGroups, r.Renormalise, r.Given, r.Scale)
}

// Sort implements kernels.Device.
func (d *Device) Sort(dst kernels.Dispatch, experts kernels.Matrix) {
	count := dst.Offsets.Cols - 1
	d.launch(kernel{"routing", "sortPairs"}, grid{x: count, y: 1, threads: 1024},
		dst.Rows, dst.Offsets, experts, experts.Rows, experts.Cols, count)
}

// Gather implements kernels.Device.
func (d *Device) Gather(dst, x, rows, scale kernels.Matrix) {
	d.launch(kernel{"routing", "gather"}, perRow(x), dst, x, rows, scale, x.Cols, rows.Cols, dst.Rows)
}

// Scatter implements kernels.Device.
func (d *Device) Scatter(dst, y, rows, scale kernels.Matrix) {
	d.launch(kernel{"routing", "scatter"}, perRow(dst), dst, y, rows, scale, dst.Cols, rows.Cols, y.Rows)
}

// Activate implements kernels.Device.
func (d *Device) Activate(dst, gate, up kernels.Matrix, f kernels.Activation) {
	d.launch(kernel{"rows", "activate"}, perRow(dst), dst, gate, up, dst.Cols, int(f.Kind), f.Alpha, f.Limit)
}

// Add implements kernels.Device.
func (d *Device) Add(dst, x kernels.Matrix, scale float32) {
	d.launch(kernel{"rows", "add"}, perRow(dst), dst, x, dst.Cols, scale)
}

// ScaleRows implements kernels.Device.
func (d *Device) ScaleRows(x, scale kernels.Matrix) {
	d.launch(kernel{"rows", "scaleRows"}, perRow(x), x, scale, x.Cols)
}

// Clamp implements kernels.Device.
func (d *Device) Clamp(x kernels.Matrix, limit float32) {
	d.launch(kernel{"rows", "clamp"}, perRow(x), x, x.Cols, limit)
}

// Compare implements kernels.Device.
func (d *Device) Compare(dst, want, got kernels.Matrix) {
	d.launch(kernel{"rows", "compare"}, perRow(dst), dst, want, got, want.Cols)
}

// RMSNorm implements kernels.Device.
func (d *Device) RMSNorm(dst, x kernels.Heads, weight kernels.Matrix, eps float32) {
	d.launch(kernel{"attention", "rmsNorm"}, perHead(x), dst, x, weight, x.Width, eps)
}

// Rotate implements kernels.Device.
func (d *Device) Rotate(x kernels.Heads, cos, sin kernels.Matrix, interleaved bool) {
	d.launch(kernel{"attention", "rotate"}, perHead(x), x, cos, sin, cos.Rows, cos.Cols, interleaved)
}

// Attend implements kernels.Device.
func (d *Device) Attend(dst kernels.Heads, a kernels.Attention) {
	d.launch(kernel{"attention", "attend"}, perHead(dst), dst, a.Q, a.K, a.V, a.SharedKey, a.Sinks,
		a.Q.Count/max(a.K.Count, 1), a.K.Width, a.Q.Width-a.K.Width, a.V.Width, a.Length, a.Window, a.Chunk, a.Scale)
}

package cpu

import (
	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// The product is blocked for the caches. A panel of weights comes from memory once and stays in
// the second level, while each group of input rows, depth columns at a time, stays in the first.
const (
	panelRows = 48
	groupRows = 4
	depth     = 1024
)

// multiplyAddsPerNano is the rough speed of one core, for choosing a number of threads.
const multiplyAddsPerNano = 32

// sums holds the products of a panel's rows with a group's.
type sums [panelRows][groupRows]float32

// group is the same columns of some input rows.
type group [groupRows][]float32

// panel is the same columns of some rows of weights.
type panel struct {
	data              []byte
	dtype             tensor.DType
	rows, cols, pitch int // pitch is in bytes
}

// part returns n columns from first on.
func (p panel) part(first, n int) panel {
	p.data, p.cols = p.data[first*p.dtype.Size():], n
	return p
}

// Linear implements kernels.Device.
func (d *Device) Linear(dst, x kernels.Matrix, w kernels.Weights, opt kernels.LinearOptions) {
	d.multiply(dst, x, w, []int{0, x.Rows}, opt)
}

// GroupedLinear implements kernels.Device.
func (d *Device) GroupedLinear(dst, x kernels.Matrix, w kernels.Weights, offsets kernels.Matrix, opt kernels.LinearOptions) {
	bounds, end := make([]int, w.Count+1), 0
	for i, offset := range row(offsets, 0) {
		if offset > float32(end) {
			end = int(min(float64(offset), float64(x.Rows)))
		}
		bounds[i] = end
	}
	d.multiply(dst, x, w, bounds, opt)
}

// multiply applies matrix i of w to rows [bounds[i], bounds[i+1]), one panel a task.
func (d *Device) multiply(dst, x kernels.Matrix, w kernels.Weights, bounds []int, opt kernels.LinearOptions) {
	panels := arith.CeilDiv(w.Out, panelRows)
	rows := max(bounds[w.Count]-bounds[0], groupRows)
	d.parallel(w.Count*panels, rows*w.Out*w.In/multiplyAddsPerNano, func(task int) {
		i, first := task/panels, task%panels*panelRows
		start, n, width := bounds[i], bounds[i+1]-bounds[i], min(panelRows, w.Out-first)
		if n == 0 {
			return
		}
		multiplyPanel(dst.RowRange(start, n).ColRange(first, width), x.RowRange(start, n),
			panel{weightRows(w, i*w.Out+first, width), w.DType, width, w.In, w.In * w.DType.Size()},
			row(opt.Bias.ColRange(first, width), i), opt.Accumulate)
	})
}

func multiplyPanel(dst, x kernels.Matrix, w panel, bias []float32, accumulate bool) {
	groups := arith.CeilDiv(x.Rows, groupRows)
	ahead := newLookahead(w, groups)
	for first := 0; first < x.Rows; first += groupRows {
		var total sums
		for col := 0; col < w.cols; col += depth {
			cols := min(depth, w.cols-col)
			var g group
			for i := range g { // A short group repeats its last row.
				g[i] = row(x, min(first+i, x.Rows-1))[col:][:cols]
			}
			total.add(g, w.part(col, cols), &ahead)
		}
		for i := range min(groupRows, x.Rows-first) {
			total.store(row(dst, first+i), i, bias, accumulate)
		}
	}
}

// lookahead fetches the memory that follows a panel, which is most likely the next panel, at a
// pace that spreads it over the arithmetic on this one.
type lookahead struct {
	offset int // in bytes from the start of the panel
	pace   int // in bytes for each step of the vector loop, which takes 3 rows by 8 columns
}

func newLookahead(w panel, groups int) lookahead {
	return lookahead{len(w.data), arith.CeilDiv(3*8*w.dtype.Size(), groups)}
}

// add adds the products of every row of w with every row of x.
func (s *sums) add(x group, w panel, ahead *lookahead) {
	if done := s.addVector(x, w, ahead); done < w.cols {
		for i := range x {
			x[i] = x[i][done:]
		}
		s.addPortable(x, w.part(done, w.cols-done))
	}
}

func (s *sums) addPortable(x group, w panel) {
	var widened [depth]float32
	// The columns that the vector loop leaves are few, so many rows are widened at once.
	band := depth / w.cols
	for r := range w.rows {
		if r%band == 0 {
			shape := tensor.Shape{min(band, w.rows-r), w.cols}
			stored := tensor.Block{Data: w.data[r*w.pitch:], DType: w.dtype, Shape: shape, Strides: []int{w.pitch / w.dtype.Size(), 1}}
			if err := kernels.Copy(kernels.FloatBlock(widened[:shape.Elements()], shape), stored); err != nil {
				panic(err) // Widening cannot fail for the dtypes that weights may have.
			}
		}
		values := widened[r%band*w.cols:][:w.cols]
		var s0, s1, s2, s3 float64
		for c, v := range values {
			weight := float64(v)
			s0 += weight * float64(x[0][c])
			s1 += weight * float64(x[1][c])
			s2 += weight * float64(x[2][c])
			s3 += weight * float64(x[3][c])
		}
		for i, sum := range [groupRows]float64{s0, s1, s2, s3} {
			s[r][i] += float32(sum)
		}
	}
}

// store writes the results for row i of the group.
func (s *sums) store(dst []float32, i int, bias []float32, accumulate bool) {
	for r := range dst {
		sum := s[r][i]
		if bias != nil {
			sum += bias[r]
		}
		if accumulate {
			sum += dst[r]
		}
		dst[r] = sum
	}
}

package cpu

import (
	"sync"

	"github.com/moeckpt/moeckpt/kernels"
)

// Rotate implements kernels.Device.
func (d *Device) Rotate(x kernels.Heads, cos, sin kernels.Matrix, interleaved bool) {
	step, gap := 1, cos.Cols
	if interleaved {
		step, gap = 2, 1
	}
	if cos.Rows == 0 {
		return
	}
	d.eachRow(x.Matrix, func(i int) {
		cosines, sines := row(cos, i%cos.Rows), row(sin, i%cos.Rows)
		for h := range x.Count {
			values := head(x, i, h)
			for j := range cosines {
				first, second := &values[j*step], &values[j*step+gap]
				a, b, c, s := float64(*first), float64(*second), float64(cosines[j]), float64(sines[j])
				*first, *second = float32(a*c-b*s), float32(b*c+a*s)
			}
		}
	})
}

// Attend implements kernels.Device.
func (d *Device) Attend(dst kernels.Heads, a kernels.Attention) {
	rows := a.Q.Rows
	queries, keys := rows*a.Q.Count, sequence(0, rows)
	d.parallel(queries, queries*a.Length*(a.Q.Width+a.V.Width)/2, func(task int) {
		i, h := task%rows, task/rows
		seen := visible(&a, i%a.Length)
		attendTo(head(dst, i, h), &a, i, h, keys[i+1-seen:i+1])
	})
}

// attendTo computes head h of row i, which sees the keys in the given rows.
func attendTo(dst []float32, a *kernels.Attention, i, h int, keys []int) {
	seen, kv, query := len(keys), h/(a.Q.Count/a.K.Count), head(a.Q, i, h)
	buffer := attentionScratch.Get().(*[]float64)
	defer attentionScratch.Put(buffer)
	*buffer = append((*buffer)[:0], make([]float64, len(dst)+seen+1)...)
	mixed, weights := (*buffer)[:len(dst)], (*buffer)[len(dst):][:seen]

	rowsOf(a.K.ColRange(kv*a.K.Step, a.K.Width)).addProducts(weights, keys, query[:a.K.Width])
	if !a.SharedKey.Absent() {
		rowsOf(a.SharedKey).addProducts(weights, keys, query[a.K.Width:][:a.SharedKey.Cols])
	}
	for j := range weights {
		weights[j] *= float64(a.Scale)
	}
	if !a.Sinks.Absent() {
		weights = append(weights, float64(row(a.Sinks, 0)[h]))
	}
	softmax(weights)
	rowsOf(a.V.ColRange(kv*a.V.Step, a.V.Width)).addWeighted(mixed[:a.V.Width], keys, weights)
	round(dst, mixed)
}

var attentionScratch = sync.Pool{New: func() any { return new([]float64) }}

// rowList is a matrix whose rows cost less to look up than with row.
type rowList struct {
	values []float32
	stride int
}

func rowsOf(m kernels.Matrix) rowList {
	if m.Absent() || m.Cols == 0 || m.Rows == 0 {
		return rowList{}
	}
	return rowList{(*m.Memory.(*[]float32))[m.Offset:], m.Stride}
}

func (r rowList) at(i, cols int) []float32 { return r.values[i*r.stride:][:cols] }

// addProducts adds to each sum the product of one of the rows with x. Four rows go
// together, since each addition must wait for the one before.
func (r rowList) addProducts(sums []float64, rows []int, x []float32) {
	n := len(x)
	for ; len(rows) >= 4; rows, sums = rows[4:], sums[4:] {
		r0, r1, r2, r3 := r.at(rows[0], n), r.at(rows[1], n), r.at(rows[2], n), r.at(rows[3], n)
		var s0, s1, s2, s3 float64
		for c, value := range x {
			v := float64(value)
			s0, s1, s2, s3 = s0+v*float64(r0[c]), s1+v*float64(r1[c]), s2+v*float64(r2[c]), s3+v*float64(r3[c])
		}
		sums[0], sums[1], sums[2], sums[3] = sums[0]+s0, sums[1]+s1, sums[2]+s2, sums[3]+s3
	}
	for j, i := range rows {
		sums[j] += inner(x, r.at(i, n))
	}
}

// addWeighted adds each of the rows, times its weight, to sums.
func (r rowList) addWeighted(sums []float64, rows []int, weights []float64) {
	n := len(sums)
	for ; len(rows) >= 4; rows, weights = rows[4:], weights[4:] {
		r0, r1, r2, r3 := r.at(rows[0], n), r.at(rows[1], n), r.at(rows[2], n), r.at(rows[3], n)
		w0, w1, w2, w3 := weights[0], weights[1], weights[2], weights[3]
		for c, sum := range sums {
			sums[c] = sum + w0*float64(r0[c]) + w1*float64(r1[c]) + w2*float64(r2[c]) + w3*float64(r3[c])
		}
	}
	for j, i := range rows {
		for c, value := range r.at(i, n) {
			sums[c] += weights[j] * float64(value)
		}
	}
}

// visible returns how many positions, itself and those just before it, a position attends to.
func visible(a *kernels.Attention, position int) int {
	seen := position + 1
	if a.Chunk > 0 {
		seen = position%a.Chunk + 1
	}
	if a.Window > 0 {
		seen = min(seen, a.Window)
	}
	return seen
}

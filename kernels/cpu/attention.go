package cpu

import "github.com/moeckpt/moeckpt/kernels"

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
	queries := rows * a.Q.Count
	d.parallel(queries, queries*a.Length*(a.Q.Width+a.V.Width)/2, func(task int) {
		i, h := task%rows, task/rows
		seen := visible(&a, i%a.Length)
		attendTo(head(dst, i, h), &a, i, h, sequence(i+1-seen, seen))
	})
}

// attendTo computes head h of row i, which sees the keys in the given rows.
func attendTo(dst []float32, a *kernels.Attention, i, h int, keys []int) {
	seen, kv, query := len(keys), h/(a.Q.Count/a.K.Count), head(a.Q, i, h)
	scratch := make([]float64, len(dst)+seen, len(dst)+seen+1)
	mixed, weights := scratch[:len(dst)], scratch[len(dst):]
	k, v, shared := rowsOf(a.K.ColRange(kv*a.K.Step, a.K.Width)), rowsOf(a.V.ColRange(kv*a.V.Step, a.V.Width)), rowsOf(a.SharedKey)
	for j, key := range keys {
		product := inner(query, k.at(key)) + inner(query[a.K.Width:], shared.at(key))
		weights[j] = product * float64(a.Scale)
	}
	if !a.Sinks.Absent() {
		weights = append(weights, float64(row(a.Sinks, 0)[h]))
	}
	softmax(weights)
	for j, weight := range weights[:seen] {
		for c, value := range v.at(keys[j]) {
			mixed[c] += weight * float64(value)
		}
	}
	round(dst, mixed)
}

// rowList is a matrix whose rows cost less to look up than with row.
type rowList struct {
	values       []float32
	stride, cols int
}

func rowsOf(m kernels.Matrix) rowList {
	if m.Absent() || m.Cols == 0 || m.Rows == 0 {
		return rowList{}
	}
	return rowList{(*m.Memory.(*[]float32))[m.Offset:], m.Stride, m.Cols}
}

func (r rowList) at(i int) []float32 { return r.values[i*r.stride:][:r.cols] }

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

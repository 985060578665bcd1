package cpu

import (
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
)

var _ kernels.SparseDevice = (*Device)(nil)

// AttendChosen implements kernels.SparseDevice.
func (d *Device) AttendChosen(dst kernels.Heads, a kernels.Attention, chosen kernels.Matrix) {
	d.parallel(a.Q.Rows, a.Q.Rows*a.Q.Count*chosen.Cols*(a.Q.Width+a.V.Width), func(i int) {
		_, keys := listed(row(chosen, i), a.K.Rows)
		for h := range a.Q.Count {
			attendTo(head(dst, i, h), &a, i, h, keys)
		}
	})
}

// listed returns the places in a list that name one of n rows, and those rows.
func listed(list []float32, n int) (places, rows []int) {
	for place, v := range list {
		if i, ok := index(v, n); ok {
			places, rows = append(places, place), append(rows, i)
		}
	}
	return places, rows
}

// IndexScores implements kernels.SparseDevice.
func (d *Device) IndexScores(dst kernels.Matrix, q kernels.Heads, keys, weights kernels.Matrix, length int) {
	d.parallel(dst.Rows, dst.Rows*dst.Cols*q.Count*q.Width, func(i int) {
		scores := row(dst, i)
		for j := range scores {
			key, sum := row(keys, i/length*dst.Cols+j), 0.0
			for h, weight := range row(weights, i) {
				sum += float64(weight) * max(0, inner(head(q, i, h), key))
			}
			scores[j] = float32(sum)
		}
	})
}

// BestKeys implements kernels.SparseDevice.
func (d *Device) BestKeys(dst, scores kernels.Matrix, length, pool int) {
	d.parallel(dst.Rows, dst.Rows*scores.Cols*nanosPerExp, func(i int) {
		keys, list := best(sequence(0, min((i%length+1)/pool, scores.Cols)), row(scores, i), dst.Cols), row(dst, i)
		slices.Sort(keys)
		for place := range list {
			if list[place] = -1; place < len(keys) {
				list[place] = float32(keys[place])
			}
		}
	})
}

// Pool implements kernels.SparseDevice.
func (d *Device) Pool(dst, values, gates, bias, chosen kernels.Matrix) {
	d.parallel(dst.Rows, dst.Rows*dst.Cols*chosen.Cols*nanosPerExp, func(i int) {
		places, rows := listed(row(chosen, i), values.Rows)
		weights := make([]float64, len(rows))
		for c := range dst.Cols {
			for n, r := range rows {
				weights[n] = float64(row(gates, r)[c]) + float64(row(bias, places[n])[c])
			}
			softmax(weights)
			var sum float64
			for n, r := range rows {
				sum += weights[n] * float64(row(values, r)[c])
			}
			row(dst, i)[c] = float32(sum)
		}
	})
}

// LayerNorm implements kernels.SparseDevice.
func (d *Device) LayerNorm(x, weight, bias kernels.Matrix, eps float32) {
	weights, biases := row(weight, 0), row(bias, 0)
	d.eachRow(x, func(i int) {
		values := row(x, i)
		var mean, variance float64
		for _, v := range values {
			mean += float64(v) / float64(x.Cols)
		}
		for _, v := range values {
			variance += (float64(v) - mean) * (float64(v) - mean) / float64(x.Cols)
		}
		for j, v := range values {
			values[j] = float32((float64(v)-mean)/math.Sqrt(variance+float64(eps))*float64(weights[j]) + float64(biases[j]))
		}
	})
}

// Connect implements kernels.SparseDevice.
func (d *Device) Connect(x kernels.Matrix, c kernels.Connection) {
	n, eps, scales, biases := c.Streams, float64(c.Eps), row(c.Scales, 0), row(c.Bias, 0)
	d.parallel(x.Rows, x.Rows*x.Cols*(nanosPerExp+c.Iterations), func(i int) {
		exact := make([]float64, x.Cols)
		for j, v := range row(x, i) {
			switch exact[j] = float64(v)*float64(scales[min(j/n, 2)]) + float64(biases[j]); j / n {
			case 0:
				exact[j] = sigmoid(exact[j]) + eps
			case 1:
				exact[j] = 2 * sigmoid(exact[j])
			}
		}
		if x.Cols > n {
			sinkhorn(exact[2*n:], n, c.Iterations, eps)
		}
		round(row(x, i), exact)
	})
}

// sinkhorn turns n*n logits into a mixing matrix, in place.
func sinkhorn(mixing []float64, n, iterations int, eps float64) {
	// divide scales each row, or each column, by its sum.
	divide := func(lineStep, step int) {
		for line := range n {
			sum := eps
			for i := range n {
				sum += mixing[line*lineStep+i*step]
			}
			for i := range n {
				mixing[line*lineStep+i*step] /= sum
			}
		}
	}
	for logits := range slices.Chunk(mixing, n) {
		softmax(logits)
	}
	for i := range mixing {
		mixing[i] += eps
	}
	divide(1, n)
	for range iterations - 1 {
		divide(n, 1)
		divide(1, n)
	}
}

package cpu

import (
	"math"

	"github.com/moeckpt/moeckpt/kernels"
)

// nanosPerExp is the rough cost of an element that needs an exponential.
const nanosPerExp = 10

// Activate implements kernels.Device.
func (d *Device) Activate(dst, gate, up kernels.Matrix, f kernels.Activation) {
	d.parallel(dst.Rows, dst.Rows*dst.Cols*nanosPerExp, func(i int) {
		out, ups := row(dst, i), row(up, i)
		for j, g := range row(gate, i) {
			u := 1.0
			if ups != nil {
				u = float64(ups[j])
			}
			out[j] = float32(activate(float64(g), u, f))
		}
	})
}

func activate(g, u float64, f kernels.Activation) float64 {
	switch f.Kind {
	case kernels.GELU: // (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel below zero.
		return g * sigmoid(2*math.Sqrt2/math.SqrtPi*(g+0.044715*g*g*g)) * u
	case kernels.SquaredReLU:
		return max(g, 0) * max(g, 0) * u
	case kernels.Sigmoid:
		return sigmoid(g) * u
	case kernels.ClampedSwiGLU:
		limit := float64(f.Limit)
		g, u = min(g, limit), max(-limit, min(u, limit))
		return g * sigmoid(float64(f.Alpha)*g) * (u + 1)
	case kernels.LimitedSwiGLU:
		limit := float64(f.Limit)
		return activate(min(g, limit), max(-limit, min(u, limit)), kernels.Activation{Kind: kernels.SiLU})
	default:
		return g * sigmoid(g) * u
	}
}

// Add implements kernels.Device.
func (d *Device) Add(dst, x kernels.Matrix, scale float32) {
	d.eachRow(dst, func(i int) { addScaled(row(dst, i), row(x, i), scale) })
}

// ScaleRows implements kernels.Device.
func (d *Device) ScaleRows(x, scale kernels.Matrix) {
	d.eachRow(x, func(i int) {
		values, factor := row(x, i), row(scale, i)[0]
		for j := range values {
			values[j] *= factor
		}
	})
}

// Clamp implements kernels.Device.
func (d *Device) Clamp(x kernels.Matrix, limit float32) {
	d.eachRow(x, func(i int) {
		values := row(x, i)
		for j, v := range values {
			values[j] = max(-limit, min(v, limit))
		}
	})
}

// RMSNorm implements kernels.Device.
func (d *Device) RMSNorm(dst, x kernels.Heads, weight kernels.Matrix, eps float32) {
	weights := row(weight, 0)
	d.eachRow(x.Matrix, func(i int) {
		for h := range x.Count {
			out, in := head(dst, i, h), head(x, i, h)
			inverse := 1 / math.Sqrt(inner(in, in)/float64(len(in))+float64(eps))
			for j, v := range in {
				normal := float64(v) * inverse
				if weights != nil {
					normal *= float64(weights[j])
				}
				out[j] = float32(normal)
			}
		}
	})
}

// Compare implements kernels.Device.
func (d *Device) Compare(dst, want, got kernels.Matrix) {
	d.eachRow(want, func(i int) {
		var squaredError, squaredNorm float64
		gots := row(got, i)
		for j, v := range row(want, i) {
			difference := float64(gots[j]) - float64(v)
			squaredError += difference * difference
			squaredNorm += float64(v) * float64(v)
		}
		round(row(dst, i), []float64{squaredError, squaredNorm})
	})
}

func sigmoid(v float64) float64 { return 1 / (1 + math.Exp(-v)) }

// softmax works in place.
func softmax(logits []float64) {
	largest, total := math.Inf(-1), 0.0
	for _, logit := range logits {
		if logit > largest { // This is quicker than max, and a NaN still spreads through the total.
			largest = logit
		}
	}
	for i, logit := range logits {
		logits[i] = math.Exp(logit - largest)
		total += logits[i]
	}
	for i := range logits {
		logits[i] /= total
	}
}

// inner returns the product of b with the start of a.
func inner(a, b []float32) (sum float64) {
	a = a[:len(b)]
	for i, v := range b {
		sum += float64(a[i]) * float64(v)
	}
	return sum
}

func addScaled(dst, x []float32, scale float32) {
	for i, v := range x {
		dst[i] += scale * v
	}
}

func round(dst []float32, exact []float64) {
	for i, v := range exact {
		dst[i] = float32(v)
	}
}

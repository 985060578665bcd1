package modules

import (
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// tokenRows has a row of activations for each token. Modules run on the host in float64, so the
// order in which ranks are summed leaves no visible noise.
type tokenRows [][]float64

func newTokenRows(tokens, width int) tokenRows {
	rows := make(tokenRows, tokens)
	for i := range rows {
		rows[i] = make([]float64, width)
	}
	return rows
}

func (r tokenRows) width() int { return len(r[0]) }

// maxWidth bounds the activations that a shape can make us allocate.
const maxWidth = 1 << 22

// anySize stands for a size in needShape that may be anything.
const anySize = -1

// needShape requires a tensor of floats.
func needShape(w rankview.Weight, what string, shape ...int) error {
	if w.Err() != nil {
		return misfitError{w.Err()}
	}
	if w.Absent() {
		return misfitf("%s is missing", what)
	}
	fits := len(w.Shape()) == len(shape) && w.DType().IsFloat()
	for axis := 0; fits && axis < len(shape); axis++ {
		fits = w.Len(axis) <= maxWidth && (shape[axis] == anySize || shape[axis] == w.Len(axis))
	}
	if !fits {
		return misfitf("%v: %v of shape %v cannot be %s, of shape %v (%d is any size)", w, w.DType(), w.Shape(), what, shape, anySize)
	}
	return nil
}

// wholeWeight returns a tensor of the unsharded model, which may be absent.
func wholeWeight(values shard.Values, name string) rankview.Weight {
	if values[name] == nil {
		return rankview.Weight{}
	}
	return rankview.FromValue(values[name])
}

func readFloats(w rankview.Weight) ([]float32, error) {
	values := make([]float32, w.Shape().Elements())
	return values, w.Read(tensor.Whole(w.Shape()), kernels.FloatBlock(values, w.Shape()))
}

// addFloats adds values to the start of dst.
func addFloats(dst []float64, values []float32) {
	for i, value := range values {
		dst[i] += float64(value)
	}
}

// linear returns x times the transpose of w, plus the bias if there is one. It reads w in bands.
func linear(x tokenRows, w, bias rankview.Weight, what string) (tokenRows, error) {
	const bandElements = 1 << 18
	in, out := x.width(), w.Len(0)
	if err := needShape(w, what, anySize, in); err != nil {
		return nil, err
	}
	y := newTokenRows(len(x), out)
	if !bias.Absent() {
		if err := needShape(bias, "the bias of "+what, out); err != nil {
			return nil, err
		}
		values, err := readFloats(bias)
		if err != nil {
			return nil, err
		}
		for _, row := range y {
			addFloats(row, values)
		}
	}
	band := max(bandElements/max(in, 1), 1)
	for first := 0; first < out; first += band {
		rows := min(band, out-first)
		values, err := readFloats(w.Narrow(0, first, rows))
		if err != nil {
			return nil, err
		}
		for row := range rows {
			for token := range x {
				y[token][first+row] += dot(x[token], values[row*in:][:in])
			}
		}
	}
	return y, nil
}

func dot(x []float64, w []float32) float64 {
	// Four sums, so that the additions need not wait for one another.
	var a, b, c, d float64
	for ; len(x) >= 4 && len(w) >= 4; x, w = x[4:], w[4:] {
		a, b, c, d = a+x[0]*float64(w[0]), b+x[1]*float64(w[1]), c+x[2]*float64(w[2]), d+x[3]*float64(w[3])
	}
	for i := range x {
		a += x[i] * float64(w[i])
	}
	return a + b + c + d
}

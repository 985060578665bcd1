package cpu

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
)

// tolerance bounds each element's error against float64, relative to the largest expected value.
const tolerance = 5e-7

var nan = float32(math.NaN())

// rig is a device with seeded inputs.
type rig struct {
	*Device
	t testing.TB
	r *rand.Rand
}

func newRig(t testing.TB) rig { return rig{New(3), t, rand.New(rand.NewPCG(1, 2))} }

// matrix returns a view inside a border of NaN, which spoils the result of a stray read.
func (b rig) matrix(rows, cols int, value func(i, j int) float32) kernels.Matrix {
	values := make([]float32, (rows+2)*(cols+3))
	for n := range values {
		if i, j := n/(cols+3)-1, n%(cols+3)-1; i >= 0 && i < rows && j >= 0 && j < cols {
			values[n] = value(i, j)
		} else {
			values[n] = nan
		}
	}
	m := b.NewMatrix(rows+2, cols+3)
	b.Upload(m, values)
	return m.RowRange(1, rows).ColRange(1, cols)
}

func (b rig) random(rows, cols int) kernels.Matrix {
	return b.matrix(rows, cols, func(_, _ int) float32 { return float32(b.r.NormFloat64()) })
}

func (b rig) literal(rows int, values ...float32) kernels.Matrix {
	cols := len(values) / rows
	return b.matrix(rows, cols, func(i, j int) float32 { return values[i*cols+j] })
}

// table reads a matrix as float64.
type table func(i, j int) float64

// snapshot returns m's values as they are now.
func (b rig) snapshot(m kernels.Matrix) table {
	values, err := b.Download(m)
	if err != nil {
		b.t.Fatal(err)
	}
	return func(i, j int) float64 { return float64(values[i*m.Cols+j]) }
}

func (b rig) check(name string, m kernels.Matrix, want table) {
	b.t.Helper()
	got, wanted, largest := b.snapshot(m), make([]float64, m.Rows*m.Cols), 0.0
	for n := range wanted {
		if wanted[n] = want(n/m.Cols, n%m.Cols); math.Abs(wanted[n]) > largest {
			largest = math.Abs(wanted[n])
		}
	}
	for n, w := range wanted {
		g := got(n/m.Cols, n%m.Cols)
		if math.IsNaN(g) != math.IsNaN(w) || math.Abs(g-w) > tolerance*largest {
			b.t.Fatalf("%s [%d %d]: element (%d, %d) is %v, want %v", name, m.Rows, m.Cols, n/m.Cols, n%m.Cols, g, w)
		}
	}
}

func (b rig) checkLiteral(name string, m kernels.Matrix, want ...float64) {
	b.t.Helper()
	b.check(name, m, func(i, j int) float64 { return want[i*m.Cols+j] })
}

func sum(n int, term func(i int) float64) (total float64) {
	for i := range n {
		total += term(i)
	}
	return total
}

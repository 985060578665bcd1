package cuda

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"os"
	"sync"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/tensor"
)

var sharedGPU = sync.OnceValues(func() (*Device, error) { return Open(0) })

// gpu returns the device that tests share. Without one it skips, unless MOECKPT_NEED_GPU is set.
func gpu(t testing.TB) *Device {
	t.Helper()
	d, err := sharedGPU()
	if err != nil && os.Getenv("MOECKPT_NEED_GPU") == "" {
		t.Skipf("needs a GPU: %v", err)
	}
	must.OK(t, err)
	return d
}

// rig makes seeded operands on a device and remembers them.
type rig struct {
	kernels.Device
	t       testing.TB
	random  *rand.Rand
	margin  int // of random values around every matrix, to catch stray writes
	views   []kernels.Matrix
	wholes  []kernels.Matrix
	weights []kernels.Weights
}

func newRig(t testing.TB, d kernels.Device, margin int) *rig {
	r := &rig{Device: d, t: t, random: rand.New(rand.NewPCG(1, 2)), margin: margin}
	t.Cleanup(func() {
		d.Free(r.wholes...)
		for _, w := range r.weights {
			d.FreeWeights(w)
		}
	})
	return r
}

// matrix returns values spread evenly over [-2, 2).
func (r *rig) matrix(rows, cols int) kernels.Matrix {
	whole := r.NewMatrix(rows+2*r.margin, cols+2*r.margin)
	values := make([]float32, whole.Rows*whole.Cols)
	for i := range values {
		values[i] = 4*r.random.Float32() - 2
	}
	r.Upload(whole, values)
	view := whole.RowRange(r.margin, rows).ColRange(r.margin, cols)
	r.views, r.wholes = append(r.views, view), append(r.wholes, whole)
	return view
}

func (r *rig) matrixOf(rows, cols int, values ...float32) kernels.Matrix {
	m := r.matrix(rows, cols)
	r.Upload(m, values)
	return m
}

func (r *rig) optional(present bool, rows, cols int) kernels.Matrix {
	if !present {
		return kernels.Matrix{}
	}
	return r.matrix(rows, cols)
}

func (r *rig) heads(rows, count, width int) kernels.Heads {
	return r.matrix(rows, count*(width+r.margin)).Heads(count, width+r.margin).Part(r.margin, width)
}

func (r *rig) set(m kernels.Matrix, i, j int, v float32) {
	r.Upload(m.RowRange(i, 1).ColRange(j, 1), []float32{v})
}

// stack returns random weights, filled in bands from many goroutines.
func (r *rig) stack(dtype tensor.DType, count, out, in int) kernels.Weights {
	w := r.NewWeights(dtype, count, out, in)
	r.weights = append(r.weights, w)
	band := max(min(count*out/3, kernels.FillBytes/max(in*dtype.Size(), 1)), 1)
	var group errgroup.Group
	for first := 0; first < count*out; first += band {
		random := rand.New(rand.NewPCG(r.random.Uint64(), 0))
		group.Go(func() error {
			return r.Fill(w, first, min(band, count*out-first), func(dst []byte) error {
				randomWeights(dst, dtype, random)
				return nil
			})
		})
	}
	must.OK(r.t, group.Wait())
	return w
}

// randomWeights writes values of either sign between 1/128 and 1/32, with every mantissa bit in use.
func randomWeights(dst []byte, dtype tensor.DType, random *rand.Rand) {
	for i := 0; i < len(dst); i += dtype.Size() {
		bits := random.Uint32()
		switch dtype {
		case tensor.F32:
			binary.LittleEndian.PutUint32(dst[i:], bits&0x80ffffff|0x3c000000)
		case tensor.BF16:
			binary.LittleEndian.PutUint16(dst[i:], uint16(bits)&0x80ff|0x3c00)
		default:
			binary.LittleEndian.PutUint16(dst[i:], uint16(bits)&0x87ff|0x2000)
		}
	}
}

func (r *rig) values(m kernels.Matrix) []float32 {
	r.t.Helper()
	values, err := r.Download(m)
	must.OK(r.t, err)
	return values
}

// relativeError is the relative L2 distance, or infinity if NaN stands in different places.
func relativeError(want, got []float32) float64 {
	var distance, norm float64
	for i := range want {
		w, g := float64(want[i]), float64(got[i])
		switch {
		case math.IsNaN(w) != math.IsNaN(g):
			return math.Inf(1)
		case math.IsNaN(w) || math.IsInf(w, 0) && w == g:
		default:
			distance, norm = distance+(g-w)*(g-w), norm+w*w
		}
	}
	if distance == 0 {
		return 0
	}
	return math.Sqrt(distance / norm)
}

// agree runs a scenario on both devices, and compares every matrix that it made, margins included.
func agree(t *testing.T, margin int, tolerance float64, scenario func(*rig)) {
	t.Helper()
	got := newRig(t, gpu(t), margin)
	want := newRig(t, cpu.New(0), margin)
	scenario(want)
	scenario(got)
	var worst float64
	for i := range want.views {
		inside := relativeError(want.values(want.views[i]), got.values(got.views[i]))
		whole := relativeError(want.values(want.wholes[i]), got.values(got.wholes[i]))
		if worst = max(worst, inside); !(max(inside, whole) <= tolerance) {
			t.Errorf("matrix %d, margin %d: relative error %.2g, with margins %.2g; want at most %g", i, margin, inside, whole, tolerance)
		}
	}
	t.Logf("worst relative error %.2g", worst)
}

// agreeAnyhow is agree on views that are aligned and on views that are not.
func agreeAnyhow(t *testing.T, name string, tolerance float64, scenario func(*rig)) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		agree(t, 4, tolerance, scenario)
		agree(t, 1, tolerance, scenario)
	})
}

package verify

import (
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

type matrix = kernels.Matrix

// machine is a device with a stream of weights, and with activations that are freed by scope.
// Errors stick in the loader.
type machine struct {
	kernels.Device
	loader *loader
	live   []matrix
}

func (m *machine) matrix(rows, cols int) matrix {
	m.live = append(m.live, m.NewMatrix(rows, cols))
	return m.live[len(m.live)-1]
}

// scope returns a function that frees the matrices made from now on.
func (m *machine) scope() (end func()) {
	mark := len(m.live)
	return func() {
		m.Free(m.live[mark:]...)
		m.live = m.live[:mark]
	}
}

// upload returns an absent matrix for no values.
func (m *machine) upload(t table) matrix {
	if len(t.values) == 0 {
		return matrix{}
	}
	x := m.matrix(t.rows(), t.cols)
	m.Upload(x, t.values)
	return x
}

func (m *machine) uploadRow(values []float32) matrix { return m.upload(table{values, len(values)}) }

// download returns zeros after a failure.
func (m *machine) download(x matrix) table {
	values, err := m.Download(x)
	if err != nil {
		m.loader.fail(err)
		values = make([]float32, x.Rows*x.Cols)
	}
	return table{values, x.Cols}
}

// distance is the squared norms of a difference and of its reference.
type distance struct{ gap, norm float64 }

func (d *distance) add(other distance) { d.gap, d.norm = d.gap+other.gap, d.norm+other.norm }

// error is at most 1 where the reference is all zeros.
func (d distance) error() Measure {
	switch {
	case !Measure(d.gap + d.norm).finite():
		return Measure(math.NaN())
	case d.norm == 0:
		return Measure(min(math.Ceil(d.gap), 1))
	}
	return Measure(math.Sqrt(d.gap / d.norm))
}

// distance compares want with as many first rows of got.
func (m *machine) distance(want, got matrix) (total distance) {
	for _, d := range m.rowDistances(want, got) {
		total.add(d)
	}
	return total
}

func (m *machine) rowDistances(want, got matrix) (rows []distance) {
	defer m.scope()()
	sums := m.matrix(want.Rows, 2)
	m.Compare(sums, want, got.RowRange(0, want.Rows))
	for row := range slices.Chunk(m.download(sums).values, 2) {
		rows = append(rows, distance{float64(row[0]), float64(row[1])})
	}
	return rows
}

// block adds its output for x to dst. It runs once, since that uses up its weights.
type block func(dst, x matrix)

// side turns one subject's rank views into blocks: it checks their shapes, reads their vectors, and
// queues their matrices. After a failure the blocks are incomplete and must not run.
type side struct {
	*machine
	*Subject
	spec *model.Spec
	// where names the part of the model being prepared.
	where string
}

func (s *side) failf(format string, args ...any) {
	s.loader.fail(fmt.Errorf("%s: %s: %w", s.Name, s.where, fmt.Errorf(format, args...)))
}

// fits reports whether w is a float tensor of this shape, and fails otherwise.
func (s *side) fits(w Weight, role model.Role, shape ...int) bool {
	switch {
	case w.err != nil:
		s.failf("%s: %w", role, w.err)
	case w.Absent():
		s.failf("no tensor holds the %s", role)
	case !w.shape.Equal(shape):
		s.failf("%s: %v: shape %v, want %v", role, w, w.shape, shape)
	case !w.dtype.IsFloat():
		s.failf("%s: %v: dtype %v, want a float type", role, w, w.dtype)
	default:
		return true
	}
	return false
}

func (s *side) vector(w Weight, role model.Role, n int) []float32 {
	if !s.fits(w, role, n) {
		return nil
	}
	values, err := shard.Load(w, tensor.F32)
	if err != nil {
		s.loader.fail(err)
	}
	return kernels.Floats(values)
}

// optional is vector, but gives nil for an absent Weight.
func (s *side) optional(w Weight, role model.Role, n int) []float32 {
	if w.Absent() {
		return nil
	}
	return s.vector(w, role, n)
}

// stack is matrices [out, in] on their way to the device: one, or one for each expert of a rank.
type stack struct {
	*machine
	out    int
	pieces []*piece
	bias   table
	// prints has a hash of the start of each matrix, once the stack has been used.
	prints []uint64
}

func (s *side) stack(matrices, biases []Weight, role model.Role, out, in int) *stack {
	st := &stack{machine: s.machine, out: out, bias: table{cols: out}, prints: make([]uint64, len(matrices))}
	biased := slices.ContainsFunc(biases, func(bias Weight) bool { return !bias.Absent() })
	for i, w := range matrices {
		if !s.fits(w, role, out, in) {
			return st
		}
		if biased {
			st.bias.values = append(st.bias.values, s.vector(biases[i], role+" bias", out)...)
		}
	}
	st.pieces = s.loader.plan(matrices, st.prints)
	return st
}

func (s *side) linear(w, bias Weight, role model.Role, out, in int) *stack {
	return s.stack([]Weight{w}, []Weight{bias}, role, out, in)
}

// addProduct adds x times the matrix to dst. With offsets, each matrix takes its own rows, as in GroupedLinear.
func (st *stack) addProduct(dst, x, offsets matrix) {
	defer st.scope()()
	bias := st.upload(st.bias)
	for _, p := range st.pieces {
		st.loader.use(p, func(w kernels.Weights) {
			part := dst.ColRange(p.firstRow, p.rows)
			options := kernels.LinearOptions{Bias: bias.RowRange(p.first, w.Count).ColRange(p.firstRow, p.rows), Accumulate: true}
			if offsets.Absent() {
				st.Linear(part, x, w, options)
			} else {
				st.GroupedLinear(part, x, w, offsets.ColRange(p.first, w.Count+1), options)
			}
		})
	}
}

// product returns x times the matrix.
func (st *stack) product(x matrix) matrix {
	dst := st.matrix(x.Rows, st.out)
	st.addProduct(dst, x, matrix{})
	return dst
}

// normalised returns the RMS norm of each row of x.
func (m *machine) normalised(x matrix, weight []float32, eps float64) matrix {
	dst := m.matrix(x.Rows, x.Cols)
	m.RMSNorm(dst.Heads(1, x.Cols), x.Heads(1, x.Cols), m.uploadRow(weight), float32(eps))
	return dst
}

func (s *side) norm(w Weight, role model.Role) block {
	weight := s.vector(w, role, s.spec.Hidden)
	return func(dst, x matrix) {
		defer s.scope()()
		s.Add(dst, s.normalised(x, weight, s.spec.NormEps), 1)
	}
}

// mlp is a SwiGLU MLP, summed over tensor ranks.
func (s *side) mlp(ranks []MLP) block {
	type shares struct{ gate, up, down *stack }
	var all []shares
	for _, rank := range ranks {
		width, hidden := rank.Up.Len(0), s.spec.Hidden
		all = append(all, shares{
			s.linear(rank.Gate, rank.GateBias, model.Gate, width, hidden),
			s.linear(rank.Up, rank.UpBias, model.Up, width, hidden),
			s.linear(rank.Down, rank.DownBias, model.Down, hidden, width),
		})
	}
	return func(dst, x matrix) {
		for _, rank := range all {
			end := s.scope()
			gate, up := rank.gate.product(x), rank.up.product(x)
			s.Activate(up, gate, up, kernels.Activation{Kind: kernels.SiLU})
			rank.down.addProduct(dst, up, matrix{})
			end()
		}
	}
}

package forward

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/loader"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// side turns one subject's rank views into computations: it checks their shapes, reads their vectors, and
// queues their matrices. After a failure they are incomplete and must not run.
type side struct {
	*device
	*rankview.Subject
	// index is 0 for A and 1 for B.
	index int
	spec  *model.Spec
	// length is that of each sequence of the input.
	length int
	// where names the part of the model being prepared.
	where string
	// selection is what the last indexer chose.
	selection selection
}

func (s *side) failf(format string, args ...any) {
	s.loader.Fail(fmt.Errorf("%s: %s: %w", s.Name, s.where, fmt.Errorf(format, args...)))
}

// fits reports whether w is a float tensor of this shape, and fails otherwise.
func (s *side) fits(w rankview.Weight, role model.Role, shape ...int) bool {
	switch {
	case w.Err() != nil:
		s.failf("%s: %w", role, w.Err())
	case w.Absent():
		s.failf("no tensor holds the %s", role)
	case !w.Shape().Equal(shape):
		s.failf("%s: %v: shape %v, want %v", role, w, w.Shape(), shape)
	case !w.DType().IsFloat():
		s.failf("%s: %v: dtype %v, want a float type", role, w, w.DType())
	default:
		return true
	}
	return false
}

// vector returns a norm's weights as the factors that they stand for.
func (s *side) vector(w rankview.Weight, role model.Role, n int) []float32 {
	values := s.floats(w, role, n)
	if s.spec.ZeroCentred(role) {
		for i := range values {
			values[i]++
		}
	}
	return values
}

func (s *side) floats(w rankview.Weight, role model.Role, shape ...int) []float32 {
	if !s.fits(w, role, shape...) {
		return nil
	}
	values, err := shard.Load(w, tensor.F32)
	if err != nil {
		s.loader.Fail(err)
	}
	return kernels.Floats(values)
}

// optional is vector, but gives nil for an absent Weight.
func (s *side) optional(w rankview.Weight, role model.Role, n int) []float32 {
	if w.Absent() {
		return nil
	}
	return s.vector(w, role, n)
}

// stack is matrices [out, in] on their way to the device: one, or one for each expert of a rank.
type stack struct {
	*device
	out    int
	pieces []*loader.Piece
	bias   table
	// hashes has a hash of the start of each matrix, once the stack has been used.
	hashes []uint64
}

func (s *side) stack(matrices, biases []rankview.Weight, role model.Role, out, in int) *stack {
	st := &stack{device: s.device, out: out, bias: table{Cols: out}, hashes: make([]uint64, len(matrices))}
	biased := slices.ContainsFunc(biases, func(bias rankview.Weight) bool { return !bias.Absent() })
	for i, w := range matrices {
		if !s.fits(w, role, out, in) {
			return st
		}
		if biased {
			st.bias.Values = append(st.bias.Values, s.vector(biases[i], role+" bias", out)...)
		}
	}
	st.pieces = s.loader.Plan(s.index, matrices, st.hashes)
	return st
}

func (s *side) linear(w, bias rankview.Weight, role model.Role, out, in int) *stack {
	return s.stack([]rankview.Weight{w}, []rankview.Weight{bias}, role, out, in)
}

// projection is linear for a rank's matrix in a role, and its bias if it has one in the other.
func (s *side) projection(rank rankview.Share, role, bias model.Role, out, in int) *stack {
	return s.linear(rank[role], rank[bias], role, out, in)
}

// addProduct adds x times the matrix to dst. With offsets, each matrix takes its own rows, as in GroupedLinear.
func (st *stack) addProduct(dst, x, offsets matrix) {
	defer st.scope()()
	bias := st.upload(st.bias)
	for _, p := range st.pieces {
		st.loader.Use(p, func(w kernels.Weights) {
			part := dst.ColRange(p.FirstRow, p.Rows)
			options := kernels.LinearOptions{Bias: bias.RowRange(p.First, w.Count).ColRange(p.FirstRow, p.Rows), Accumulate: true}
			if offsets.Absent() {
				st.Linear(part, x, w, options)
			} else {
				st.GroupedLinear(part, x, w, offsets.ColRange(p.First, w.Count+1), options)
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

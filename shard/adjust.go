package shard

import (
	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Adjusted is a matrix of floats whose values are changed as they are read, and rounded to its own type.
type Adjusted struct {
	Value
	// Adjust changes the values of a box, which are row-major. It is called from many goroutines at once.
	Adjust func(box tensor.Box, values []float32) error
	// WholeRows makes each box as wide as the matrix.
	WholeRows bool
	// Reads lists the other values that Adjust depends on.
	Reads []Value
}

// Operands lets Views see through the value.
func (a *Adjusted) Operands() []Value { return append([]Value{a.Value}, a.Reads...) }

func (a *Adjusted) order() []int {
	if a.WholeRows {
		return rowMajor(2)
	}
	return storedOrder(a.Value)
}

// Read implements Value.
func (a *Adjusted) Read(box tensor.Box, dst tensor.Block) error {
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	all, limit := box, windowBytes/2
	if a.WholeRows {
		all, limit = box.With(1, 0, a.Shape()[1]), max(limit, a.Shape()[1])
	}
	for band := range tiles(all, bandShape(all.Size, a.order(), limit)) {
		memory.reset()
		values := memory.block(tensor.F32, band.Size, rowMajor(2))
		if err := a.Value.Read(band, values); err != nil {
			return err
		}
		if err := a.Adjust(band, vector.As[float32](values.Data)); err != nil {
			return err
		}
		if dst.DType != a.DType() {
			rounded := memory.block(a.DType(), band.Size, rowMajor(2))
			if err := kernels.Copy(rounded, values); err != nil {
				return err
			}
			values = rounded
		}
		if err := copyOverlap(dst, box, values, band); err != nil {
			return err
		}
	}
	return nil
}

// Rows pairs rows of a parameter with rows of an expression, counted through its leading axes.
type Rows struct {
	Param string
	// Count rows of the parameter, from Start on, are those of the expression from First on, Step apart.
	Start, Count, First, Step int
}

// Rows lists the rows of an expression that only joins, cuts and stacks whole rows of matrices. ok is false for any other.
func (e Expr) Rows() (rows []Rows, ok bool) {
	if ok = len(e.shape) >= 2; !ok {
		return nil, false
	}
	width := e.shape[len(e.shape)-1]
	err := e.pieces(tensor.Whole(e.shape), e.shape.Strides(), func(p piece) error {
		switch {
		case p.param == nil:
		case p.param.literal != nil || len(p.box.Size) != 2 || p.box.Size[1] != width || p.param.shape[1] != width || width > 1 && p.strides[1] != 1:
			ok = false
		default:
			rows = append(rows, Rows{p.param.name, p.box.Start[0], p.box.Size[0], p.offset / width, p.strides[0] / width})
		}
		return nil
	})
	return rows, ok && err == nil
}

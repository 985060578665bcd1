package shard

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Value is a logical tensor that can be read box by box, from many goroutines at once.
// It is stored, constant, decoded or computed; it never has to exist whole in memory.
type Value interface {
	DType() tensor.DType
	Shape() tensor.Shape
	// Read fills dst, whose shape is box.Size. It may have any strides and, if the value is of a
	// float type, any wide float type.
	Read(box tensor.Box, dst tensor.Block) error
}

// Values holds logical parameters by name.
type Values map[string]Value

func (vs Values) of(p *param) Value {
	if p.literal != nil {
		return p.literal
	}
	return vs[p.name]
}

// checked returns a parameter's value if it has the shape that the expression assumes.
func (vs Values) checked(p *param) (Value, error) {
	v := vs.of(p)
	if v == nil {
		return nil, fmt.Errorf("the model has no %s", p.name)
	}
	if !v.Shape().Equal(p.shape) {
		return nil, fmt.Errorf("%s: shape %v, want %v", p.name, v.Shape(), p.shape)
	}
	return v, nil
}

// Load reads the whole of a small value into memory, as dtype.
func Load(v Value, dtype tensor.DType) (tensor.Block, error) {
	block := tensor.NewBlock(dtype, v.Shape())
	return block, v.Read(tensor.Whole(v.Shape()), block)
}

// DType returns the type in which e is stored with no loss: that of its parameters, or F32 if they
// are floats of different types. It also checks that each parameter exists with the shape assumed.
func (vs Values) DType(e Expr) (tensor.DType, error) {
	dtype, err := tensor.DType(0), e.err
	e.params(func(p *param) {
		var v Value
		if err == nil {
			v, err = vs.checked(p)
		}
		switch {
		case err != nil:
		case dtype == 0 || v.DType().Holds(dtype):
			dtype = v.DType()
		case dtype.Holds(v.DType()):
		case tensor.F32.Holds(dtype) && tensor.F32.Holds(v.DType()):
			dtype = tensor.F32
		default:
			err = fmt.Errorf("%s is %v and cannot share a tensor with %v", p.name, v.DType(), dtype)
		}
	})
	return dtype, err
}

// Constant returns a value held in memory. Strides of zero make one element stand for many.
func Constant(block tensor.Block) Value { return constant{block} }

type constant struct{ block tensor.Block }

func (c constant) DType() tensor.DType { return c.block.DType }
func (c constant) Shape() tensor.Shape { return c.block.Shape }

func (c constant) Read(box tensor.Box, dst tensor.Block) error {
	return kernels.Copy(dst, c.block.Slice(box))
}

// Compose returns the value of an expression over other values.
func Compose(e Expr, values Values) (Value, error) {
	dtype, err := values.DType(e)
	if err != nil {
		return nil, err
	}
	if dtype == 0 {
		return nil, fmt.Errorf("an expression of padding alone has no dtype")
	}
	if whole, ok := e.node.(*param); ok {
		return values.of(whole), nil
	}
	operands := Values{}
	e.params(func(p *param) { operands[p.name] = values[p.name] })
	return &composed{e, operands, dtype}, nil
}

type composed struct {
	expr     Expr
	operands Values
	dtype    tensor.DType
}

func (c *composed) DType() tensor.DType { return c.dtype }
func (c *composed) Shape() tensor.Shape { return c.expr.shape }

func (c *composed) Operands() (operands []Value) {
	for _, name := range slices.Sorted(maps.Keys(c.operands)) {
		operands = append(operands, c.operands[name])
	}
	return operands
}

func (c *composed) Read(box tensor.Box, dst tensor.Block) error {
	return c.expr.pieces(box, dst.Strides, func(p piece) error {
		if p.param != nil {
			return c.operands.of(p.param).Read(p.box, p.in(dst))
		}
		var zero [8]byte
		return kernels.Copy(p.in(dst), tensor.Block{Data: zero[:], DType: dst.DType, Shape: p.box.Size, Strides: make([]int, len(p.strides))})
	})
}

// Cast returns v rounded to nearest even in another float type. Reading fails on overflow.
func Cast(v Value, dtype tensor.DType) Value {
	if v.DType() == dtype {
		return v
	}
	return &cast{v, dtype}
}

type cast struct {
	Value
	dtype tensor.DType
}

func (c *cast) DType() tensor.DType { return c.dtype }
func (c *cast) Operands() []Value   { return []Value{c.Value} }
func (c *cast) order() []int        { return storedOrder(c.Value) }

func (c *cast) Read(box tensor.Box, dst tensor.Block) error {
	if dst.DType == c.dtype {
		return c.Value.Read(box, dst)
	}
	return readThrough(c.Value, c.dtype, box, func(part tensor.Box, rounded tensor.Block) error {
		return kernels.Copy(dst.Slice(part.Within(box)), rounded)
	})
}

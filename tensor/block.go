package tensor

// Block is a strided tensor in memory. Its first element is at Data[0]; strides count elements
// and are never negative.
type Block struct {
	Data    []byte
	DType   DType
	Shape   Shape
	Strides []int
}

// NewBlock allocates a contiguous block of zeros.
func NewBlock(dtype DType, shape Shape) Block {
	return BlockOf(make([]byte, shape.Elements()*dtype.Size()), dtype, shape)
}

// BlockOf lays a contiguous block over the start of data.
func BlockOf(data []byte, dtype DType, shape Shape) Block {
	return Block{data[:shape.Elements()*dtype.Size()], dtype, shape, shape.Strides()}
}

// Slice returns a part of the block that shares its memory.
func (b Block) Slice(box Box) Block {
	if box.Size.Elements() > 0 {
		b.Data = b.Data[box.offset(b.Strides)*b.DType.Size():]
	}
	b.Shape = box.Size
	return b
}

// Contiguous reports whether the block is row-major with no gaps.
func (b Block) Contiguous() bool { return b.Shape.rowMajor(b.Strides) }

// Bytes returns the memory from the block's first element to its last.
func (b Block) Bytes() []byte { return b.Data[:b.Shape.Span(b.Strides)*b.DType.Size()] }

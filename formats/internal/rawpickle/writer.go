package rawpickle

import (
	"encoding/binary"
	"math"
	"math/big"
	"slices"
)

// Writer appends the opcodes of protocol 2 that torch's weights_only loader allows. Its methods
// push and combine values as the loader's stack machine will.
type Writer struct {
	data    []byte
	memo    int
	globals map[[2]string]int
}

// NewWriter starts a pickle that is expected to take about capacity bytes.
func NewWriter(capacity int) *Writer {
	return &Writer{data: append(make([]byte, 0, capacity), opProto, 2), globals: map[[2]string]int{}}
}

// Len returns the bytes written so far.
func (w *Writer) Len() int { return len(w.data) }

// Stop ends the pickle and returns it.
func (w *Writer) Stop() []byte { return append(w.data, opStop) }

// Op is an opcode that has no operand.
type Op byte

// The opcodes for Writer.Op.
const (
	PushNone     Op = opNone
	PushTrue     Op = opNewTrue
	PushFalse    Op = opNewFalse
	EmptyTuple   Op = opEmptyTuple
	EmptyList    Op = opEmptyList
	EmptyDict    Op = opEmptyDict
	Mark         Op = opMark
	Appends      Op = opAppends  // back to the mark
	SetItems     Op = opSetItems // back to the mark
	Reduce       Op = opReduce
	NewObj       Op = opNewObj
	Build        Op = opBuild
	AsPersistent Op = opBinPersID
)

// Op writes opcodes.
func (w *Writer) Op(ops ...Op) {
	for _, op := range ops {
		w.data = append(w.data, byte(op))
	}
}

// Tuple pushes a tuple of size values, each pushed by item.
func (w *Writer) Tuple(size int, item func(i int)) {
	closing := byte(opTuple)
	switch {
	case size == 0:
		closing = opEmptyTuple
	case size <= 3:
		closing = opTuple1 + byte(size-1)
	default:
		w.Op(Mark)
	}
	for i := range size {
		item(i)
	}
	w.data = append(w.data, closing)
}

// Batches adds count items to the container on top of the stack with op, Appends or SetItems.
// Like Python, it adds a thousand at a time, to keep the loader's stack small.
func (w *Writer) Batches(op Op, count int, item func(i int)) {
	const batch = 1000
	for start := 0; start < count; start += batch {
		w.Op(Mark)
		for i := start; i < min(start+batch, count); i++ {
			item(i)
		}
		w.Op(op)
	}
}

// Int pushes an integer.
func (w *Writer) Int(n int) {
	switch {
	case n == int(uint8(n)):
		w.data = append(w.data, opBinInt1, byte(n))
	case n == int(uint16(n)):
		w.data = binary.LittleEndian.AppendUint16(append(w.data, opBinInt2), uint16(n))
	case n == int(int32(n)):
		w.data = binary.LittleEndian.AppendUint32(append(w.data, opBinInt), uint32(n))
	default:
		w.data = binary.LittleEndian.AppendUint64(append(w.data, opLong1, 8), uint64(n))
	}
}

// BigInt pushes an integer, and reports whether it fits the 255 bytes that the opcode allows.
func (w *Writer) BigInt(n *big.Int) bool {
	magnitude := n
	if n.Sign() < 0 {
		magnitude = new(big.Int).Not(n)
	}
	size := magnitude.BitLen()/8 + 1
	if size > math.MaxUint8 {
		return false
	}
	modulus := new(big.Int).Lsh(big.NewInt(1), uint(8*size))
	digits := new(big.Int).Mod(n, modulus).FillBytes(make([]byte, size))
	slices.Reverse(digits)
	w.data = append(append(w.data, opLong1, byte(size)), digits...)
	return true
}

// Float pushes a float.
func (w *Writer) Float(f float64) {
	w.data = binary.BigEndian.AppendUint64(append(w.data, opBinFloat), math.Float64bits(f))
}

// String pushes a string.
func (w *Writer) String(s string) {
	w.data = append(binary.LittleEndian.AppendUint32(append(w.data, opBinUnicode), uint32(len(s))), s...)
}

// Global pushes a module's attribute. Neither name may contain a newline.
func (w *Writer) Global(module, name string) {
	key := [2]string{module, name}
	if index, ok := w.globals[key]; ok {
		w.Get(index)
		return
	}
	w.data = append(append(w.data, opGlobal), module+"\n"+name+"\n"...)
	w.globals[key] = w.Put()
}

// Put remembers the top of the stack, and returns the index for Get.
func (w *Writer) Put() int {
	w.indexed(opBinPut, opLongBinPut, w.memo)
	w.memo++
	return w.memo - 1
}

// Get pushes a remembered value.
func (w *Writer) Get(index int) { w.indexed(opBinGet, opLongBinGet, index) }

func (w *Writer) indexed(short, long byte, index int) {
	if index <= math.MaxUint8 {
		w.data = append(w.data, short, byte(index))
		return
	}
	w.data = binary.LittleEndian.AppendUint32(append(w.data, long), uint32(index))
}

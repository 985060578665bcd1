package rawpickle

import (
	"bytes"
	"errors"
	"fmt"
	"math/bits"
)

// MaxSize is the most bytes that a pickle may have.
const MaxSize = 256 << 20

const (
	maxStack   = 1 << 22
	maxOpcodes = 100 << 20

	nodeSize, refSize, attachmentSize = 16, 4, 128 // bytes of memory, for the budget
)

// The nodes that every graph starts with, after Missing.
const (
	refNone ref = iota + 1
	refFalse
	refTrue
	refEmptyTuple
)

// machine runs opcodes. The first failure sticks in err and ends the run after that opcode;
// until then operations carry on with Missing values.
type machine struct {
	graph
	pos    int
	stack  []ref
	marks  []uint32
	memo   table[ref]
	budget int
	err    error
}

// Parse reads a pickle of protocol 2 to 5, in at most about budget bytes of memory beyond data.
// The result refers to data.
func Parse(data []byte, budget int) (Node, error) {
	if len(data) > MaxSize {
		return Node{}, fmt.Errorf("pickle has %d bytes; the limit is %d", len(data), MaxSize)
	}
	if len(data) < 2 || data[0] != opProto || data[1] < 2 || data[1] > 5 {
		return Node{}, fmt.Errorf("not a pickle of protocol 2 to 5: it starts with %q", data[:min(len(data), 8)])
	}
	m := &machine{graph: graph{data: data}, budget: budget}
	for _, kind := range []Kind{Missing, None, False, True, Tuple} {
		m.add(node{kind: kind})
	}
	for range maxOpcodes {
		start := m.pos
		op, operand := m.next()
		if op == opStop {
			m.need(1)
		} else if m.err == nil {
			m.step(op, operand)
		}
		if m.budget < 0 || len(m.stack)+len(m.marks) > maxStack {
			m.fail(fmt.Errorf("too many values; the limits are %d MiB of them, and %d in one tuple or batch", budget>>20, maxStack))
		}
		if m.err != nil {
			return Node{}, fmt.Errorf("pickle, at byte %d: %w", start, m.err)
		}
		if op == opStop {
			g := m.graph // lets go of the memo and the stack
			return Node{&g, m.pop()}, nil
		}
	}
	return Node{}, fmt.Errorf("pickle has over %d opcodes, which is the limit", maxOpcodes)
}

func (m *machine) fail(err error) {
	if m.err == nil {
		m.err = err
	}
}

var errCutShort = errors.New("cut short")

func (m *machine) next() (op byte, operand uint64) {
	rest := m.data[m.pos:]
	if len(rest) == 0 || len(rest) <= int(operandSize[rest[0]]) {
		m.fail(errCutShort)
		return 0, 0
	}
	size := int(operandSize[rest[0]])
	for i := size; i > 0; i-- {
		operand = operand<<8 | uint64(rest[i])
	}
	m.pos += 1 + size
	return rest[0], operand
}

func (m *machine) step(op byte, operand uint64) {
	switch op {
	case opProto, opFrame:
	case opMemoize:
		m.put(uint64(m.memo.size))
	case opBinPut, opLongBinPut:
		m.put(operand)
	case opBinGet, opLongBinGet:
		m.get(operand)
	case opMark:
		m.marks = append(m.marks, uint32(len(m.stack)))
	case opPop:
		m.pop()
	case opPopMark:
		m.take(m.popMark())
	case opDup:
		m.push(m.top())

	case opNone:
		m.push(refNone)
	case opNewFalse:
		m.push(refFalse)
	case opNewTrue:
		m.push(refTrue)
	case opBinInt1, opBinInt2:
		m.push(inlineInt | ref(operand))
	case opBinInt:
		m.pushInt(int64(int32(operand)))
	case opLong1:
		m.pushLong(operand)
	case opBinFloat:
		m.pushNumber(Float, bits.ReverseBytes64(operand))
	case opShortBinUnicode, opBinUnicode, opBinUnicode8, opShortBinString, opBinString:
		m.push(m.add(m.text(String, operand)))
	case opShortBinBytes, opBinBytes, opBinBytes8:
		m.push(m.add(m.text(Bytes, operand)))
	case opByteArray8:
		m.push(m.add(m.text(ByteArray, operand)))

	case opEmptyTuple:
		m.push(refEmptyTuple)
	case opTuple1, opTuple2, opTuple3:
		m.collect(Tuple, int(op-opTuple1)+1)
	case opTuple:
		m.collect(Tuple, m.popMark())
	case opFrozenSet:
		m.collect(FrozenSet, m.popMark())
	case opEmptyList:
		m.collect(List, 0)
	case opEmptyDict:
		m.collect(Dict, 0)
	case opEmptySet:
		m.collect(Set, 0)
	case opAppend:
		m.extend(List, 1)
	case opAppends:
		m.extend(List, m.popMark())
	case opSetItem:
		m.extend(Dict, 2)
	case opSetItems:
		m.extend(Dict, m.popMark())
	case opAddItems:
		m.extend(Set, m.popMark())

	case opGlobal:
		m.pushLine()
		m.pushLine()
		m.global()
	case opStackGlobal:
		m.global()
	case opReduce:
		m.object(Call)
	case opNewObj:
		m.object(New)
	case opNewObjEx:
		m.collect(Tuple, 3)
		m.push(m.add(node{kind: Call, b: uint32(m.pop())}))
	case opBuild:
		m.build()
	case opBinPersID:
		m.collect(PersistentID, 1)
	default:
		m.fail(fmt.Errorf("opcode %#02x is not supported", op))
	}
}

func (m *machine) add(n node) ref {
	m.budget -= nodeSize
	return ref(m.nodes.add(n))
}

func (m *machine) kind(r ref) Kind { return Node{&m.graph, r}.Kind() }

func (m *machine) push(r ref) { m.stack = append(m.stack, r) }

var errUnderflow = errors.New("an opcode lacks its values")

func (m *machine) need(count int) bool {
	if count < 0 || count > len(m.stack) {
		m.fail(errUnderflow)
		return false
	}
	return true
}

func (m *machine) top() ref {
	if !m.need(1) {
		return 0
	}
	return m.stack[len(m.stack)-1]
}

func (m *machine) pop() ref {
	r := m.top()
	m.take(1)
	return r
}

// take pops values. The result is valid until the next push.
func (m *machine) take(count int) (taken []ref) {
	if m.need(count) {
		rest := len(m.stack) - count
		m.stack, taken = m.stack[:rest], m.stack[rest:]
	}
	return taken
}

// popMark returns the number of values above the last mark, which is negative if there is none.
func (m *machine) popMark() int {
	if len(m.marks) == 0 {
		return -1
	}
	mark := m.marks[len(m.marks)-1]
	m.marks = m.marks[:len(m.marks)-1]
	return len(m.stack) - int(mark)
}

// put relies on picklers numbering the memo in order, from 0 or 1.
func (m *machine) put(index uint64) {
	if index > uint64(m.memo.size)+1 {
		m.fail(fmt.Errorf("memo entry %d is out of order", index))
		return
	}
	for uint64(m.memo.size) <= index {
		m.memo.add(0)
		m.budget -= refSize
	}
	*m.memo.at(uint32(index)) = m.top()
}

func (m *machine) get(index uint64) {
	if index >= uint64(m.memo.size) || *m.memo.at(uint32(index)) == 0 {
		m.fail(fmt.Errorf("memo entry %d was never stored", index))
		return
	}
	m.push(*m.memo.at(uint32(index)))
}

func (m *machine) text(kind Kind, size uint64) node {
	if size > uint64(len(m.data)-m.pos) {
		m.fail(errCutShort)
		return node{}
	}
	m.pos += int(size)
	return node{kind: kind, a: uint32(m.pos) - uint32(size), b: uint32(size)}
}

func (m *machine) pushLine() {
	// With no newline left, the size is out of range.
	line := m.text(String, uint64(bytes.IndexByte(m.data[m.pos:], '\n')))
	m.text(String, 1)
	m.push(m.add(line))
}

func (m *machine) pushNumber(kind Kind, value uint64) {
	m.push(m.add(node{kind: kind, a: uint32(value), b: uint32(value >> 32)}))
}

func (m *machine) pushInt(value int64) {
	if value >= 0 && value < int64(inlineInt) {
		m.push(inlineInt | ref(value))
		return
	}
	m.pushNumber(Int, uint64(value))
}

// pushLong reads a little-endian two's complement number.
func (m *machine) pushLong(size uint64) {
	digits := m.text(BigInt, size)
	if digits.b > 8 {
		m.push(m.add(digits))
		return
	}
	var value int64
	for _, digit := range m.data[digits.a : digits.a+digits.b] {
		value = int64(uint64(value)>>8) | int64(digit)<<56
	}
	m.pushInt(value >> (64 - 8*digits.b))
}

// collect replaces the top values with a container of them.
func (m *machine) collect(kind Kind, count int) {
	container := node{kind: kind}
	m.addItems(&container, m.take(count))
	m.push(m.add(container))
}

// extend moves the top values into the container below them.
func (m *machine) extend(kind Kind, count int) {
	items := m.take(count)
	target := m.top()
	if found := m.kind(target); (found == Call || found == New) && kind != Set {
		target = m.attach(attachment{target, kind})
	}
	if m.kind(target) != kind || kind == Dict && count%2 != 0 {
		m.fail(errors.New("items are added to a value that cannot take them"))
		return
	}
	m.addItems(m.nodes.at(uint32(target)), items)
}

func (m *machine) attach(key attachment) ref {
	if m.attached == nil {
		m.attached = map[attachment]ref{}
	}
	if m.attached[key] == 0 {
		m.attached[key] = m.add(node{kind: key.kind})
		m.budget -= attachmentSize
	}
	return m.attached[key]
}

// addItems moves a container that is full to the end of the items, with room to double.
func (m *machine) addItems(container *node, items []ref) {
	if size := container.b + uint32(len(items)); size > container.c {
		capacity := max(size, 2*container.c)
		if m.budget -= refSize * int(capacity); m.budget < 0 {
			return
		}
		start := m.items.size
		for i := range container.b {
			m.items.add(*m.items.at(container.a + i))
		}
		for range capacity - container.b {
			m.items.add(0)
		}
		container.a, container.c = start, capacity
	}
	for _, item := range items {
		*m.items.at(container.a + container.b) = item
		container.b++
	}
}

func (m *machine) global() {
	m.collect(Global, 2)
	if global := (Node{&m.graph, m.top()}); global.At(0).Kind() != String || global.At(1).Kind() != String {
		m.fail(errors.New("a global's module and name must be strings"))
	}
}

func (m *machine) object(kind Kind) {
	args := m.pop()
	class := m.pop()
	if m.kind(args) != Tuple {
		m.fail(errors.New("a call's arguments must be a tuple"))
	}
	m.push(m.add(node{kind: kind, a: uint32(class), b: uint32(args)}))
}

func (m *machine) build() {
	state := m.pop()
	object := m.top()
	if kind := m.kind(object); kind != Call && kind != New || m.nodes.at(uint32(object)).c != 0 {
		m.fail(errors.New("state is given to a value that is no object, or given twice"))
		return
	}
	m.nodes.at(uint32(object)).c = uint32(state)
}

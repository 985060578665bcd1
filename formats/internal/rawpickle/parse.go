package rawpickle

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"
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

var errCutShort = errors.New("cut short; copy or download it again")

func (m *machine) next() (op byte, operand uint64) {
	rest := m.data[m.pos:]
	if len(rest) <= 8 {
		// Near the end, pad with zeros so that the same load serves.
		rest = append(slices.Clip(rest), make([]byte, 9)...)
	}
	size := operandSize[rest[0]]
	if m.pos += 1 + int(size); m.pos > len(m.data) {
		m.fail(errCutShort)
	}
	return rest[0], binary.LittleEndian.Uint64(rest[1:]) & (1<<(8*size) - 1)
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

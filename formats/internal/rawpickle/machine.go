package rawpickle

import (
	"bytes"
	"errors"
	"fmt"
)

func (m *machine) add(n node) ref {
	m.budget -= nodeSize
	i := m.nodes.reserve(1)
	*m.nodes.at(i) = n
	return ref(i)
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
	if count := uint32(index) + 1; count > m.memo.size {
		m.budget -= refSize * int(count-m.memo.size)
		m.memo.reserve(count - m.memo.size)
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
		start := m.items.reserve(capacity)
		for i := range container.b {
			*m.items.at(start + i) = *m.items.at(container.a + i)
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

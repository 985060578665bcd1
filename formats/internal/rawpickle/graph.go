package rawpickle

import (
	"math"
	"math/big"
	"slices"
)

// Kind is the type of a Node.
type Kind uint8

// The kinds. Those from Tuple on are containers, read with Len and At.
const (
	Missing Kind = iota // the answer to a question that does not apply
	None
	False
	True
	Int
	BigInt
	Float
	String
	Bytes
	ByteArray
	Global // At(0) is the module and At(1) the name
	Call   // class(*args); with no class, args are those of copyreg.__newobj_ex__
	New    // class.__new__(class, *args)
	Tuple
	List
	Dict // keys and values alternate
	Set
	FrozenSet
	PersistentID // At(0) is the id
)

// ref is an index into graph.nodes or, with the top bit set, a small integer itself.
type ref uint32

const inlineInt ref = 1 << 31

// node holds no pointers, so the garbage collector has nothing to scan.
//
//	numbers      a, b: the low and high bits
//	text         a, b: offset and length in the input
//	containers   a, b, c: offset, length and capacity in graph.items
//	Call, New    a, b, c: class, args and state
type node struct {
	kind    Kind
	a, b, c uint32
}

// attachment names the list or dict that holds what was added to an object, such as an OrderedDict.
type attachment struct {
	object ref
	kind   Kind
}

type graph struct {
	data     []byte
	nodes    table[node]
	items    table[ref]
	attached map[attachment]ref
}

const pageSize = 1 << 14

// table is an array that grows without copying, so that its peak memory is its size.
type table[T any] struct {
	pages          [][]T
	size, capacity uint32
}

func (t *table[T]) at(i uint32) *T { return &t.pages[i/pageSize][i%pageSize] }

// reserve adds count zeros, and returns the index of the first.
func (t *table[T]) reserve(count uint32) uint32 {
	if t.size += count; t.size > t.capacity {
		t.grow()
	}
	return t.size - count
}

func (t *table[T]) grow() {
	// The first page grows from little, since most pickles are tiny.
	if t.capacity < pageSize {
		t.capacity = min(pageSize, 4*t.size)
		page := make([]T, t.capacity)
		if t.pages != nil {
			copy(page, t.pages[0])
		}
		t.pages = [][]T{page}
	}
	for ; t.capacity < t.size; t.capacity += pageSize {
		t.pages = append(t.pages, make([]T, pageSize))
	}
}

// Node is a value in a parsed pickle. No method panics: one that does not apply to the node's
// kind returns a Missing node or a zero, so that calls can be chained and checked once.
type Node struct {
	g   *graph
	ref ref
}

func (n Node) node() node {
	if n.ref&inlineInt != 0 {
		return node{kind: Int, a: uint32(n.ref &^ inlineInt)}
	}
	return *n.g.nodes.at(uint32(n.ref))
}

// Kind returns the node's type.
func (n Node) Kind() Kind { return n.node().kind }

// ID is the same for every reference to one value. It is below Count, except for an Int.
func (n Node) ID() int { return int(n.ref) }

// Count returns the number of distinct values in the whole pickle.
func (n Node) Count() int { return int(n.g.nodes.size) }

// Int returns the value of an Int.
func (n Node) Int() (int, bool) {
	d := n.node()
	return int(d.b)<<32 | int(d.a), d.kind == Int
}

// Float returns the value of a Float.
func (n Node) Float() float64 {
	d := n.node()
	return math.Float64frombits(uint64(d.b)<<32 | uint64(d.a))
}

// BigInt returns the value of a BigInt.
func (n Node) BigInt() *big.Int {
	digits := slices.Clone(n.Text())
	slices.Reverse(digits)
	value := new(big.Int).SetBytes(digits)
	if len(digits) > 0 && digits[0] >= 0x80 {
		value.Sub(value, new(big.Int).Lsh(big.NewInt(1), uint(8*len(digits))))
	}
	return value
}

// Text returns the bytes of a String, Bytes or ByteArray. They are part of the input.
func (n Node) Text() []byte {
	switch d := n.node(); d.kind {
	case String, Bytes, ByteArray, BigInt:
		return n.g.data[d.a : d.a+d.b]
	default:
		return nil
	}
}

// Len returns the number of a container's items.
func (n Node) Len() int {
	if d := n.node(); d.kind >= Tuple || d.kind == Global {
		return int(d.b)
	}
	return 0
}

// At returns a container's item.
func (n Node) At(i int) Node {
	if d := n.node(); (d.kind >= Tuple || d.kind == Global) && uint(i) < uint(d.b) {
		return Node{n.g, *n.g.items.at(d.a + uint32(i))}
	}
	return Node{g: n.g}
}

// Object returns the parts of a Call or New.
func (n Node) Object() (class, args, state Node) {
	d := n.node()
	if d.kind != Call && d.kind != New {
		d = node{}
	}
	return Node{n.g, ref(d.a)}, Node{n.g, ref(d.b)}, Node{n.g, ref(d.c)}
}

// Attached returns the List or Dict of the items that were added to an object.
func (n Node) Attached(kind Kind) Node { return Node{n.g, n.g.attached[attachment{n.ref, kind}]} }

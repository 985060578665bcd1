package pickle

import (
	"bytes"
	"fmt"

	raw "github.com/moeckpt/moeckpt/formats/internal/rawpickle"
)

// MaxSize is the most bytes that a pickle may have.
const MaxSize = 64 << 20

const (
	graphBudget = 64 << 20
	maxDepth    = 200

	// A value's weight is about its size in memory if nothing in it were shared. Without a limit,
	// a few bytes of pickle could unfold into billions of items for any code that walks the value.
	maxWeight   = 256 << 20
	valueWeight = 16
)

// Decode returns the value of a pickle.
func Decode(data []byte) (any, error) { return DecodeWith(data, nil) }

// DecodeWith is Decode, but passes each *Dict, *Object and PersistentID to replace, innermost
// first, and puts the result in its place.
func DecodeWith(data []byte, replace func(any) (any, error)) (any, error) {
	if len(data) > MaxSize {
		return nil, fmt.Errorf("pickle has %d bytes; the limit is %d", len(data), MaxSize)
	}
	root, err := raw.Parse(data, graphBudget)
	if err != nil {
		return nil, err
	}
	d := decoder{replace: replace, values: make([]any, root.Count()), weights: make([]int32, root.Count())}
	value := d.decode(root)
	if d.err != nil {
		return nil, d.err
	}
	return value, nil
}

// decoder turns nodes into values. After the first failure, which sticks in err, all are nil.
type decoder struct {
	replace func(any) (any, error)
	values  []any   // by node; a container is here before its items are decoded, which closes cycles
	weights []int32 // by node; zero until the node is first met
	weight  int
	depth   int
	err     error
}

func (d *decoder) decode(n raw.Node) any {
	if d.err != nil {
		return nil
	}
	if value, ok := n.Int(); ok {
		d.weigh(valueWeight)
		return value
	}
	id := n.ID()
	if d.weights[id] != 0 {
		d.weigh(int(d.weights[id]))
		return d.values[id]
	}
	if d.depth++; d.depth > maxDepth {
		d.err = fmt.Errorf("pickle nests values over %d deep, which is the limit", maxDepth)
	}
	before := d.weight
	d.weights[id] = valueWeight
	d.weigh(valueWeight + len(n.Text()))
	d.values[id] = d.build(n)
	d.weights[id] = int32(d.weight - before)
	d.depth--
	return d.values[id]
}

func (d *decoder) weigh(weight int) {
	if d.weight += weight; d.weight > maxWeight && d.err == nil {
		d.err = fmt.Errorf("pickle unfolds to over %d MiB of values, which is the limit", maxWeight>>20)
	}
}

func (d *decoder) build(n raw.Node) any {
	switch kind := n.Kind(); kind {
	case raw.False, raw.True:
		return kind == raw.True
	case raw.BigInt:
		return n.BigInt()
	case raw.Float:
		return n.Float()
	case raw.String:
		return string(n.Text())
	case raw.Bytes:
		return bytes.Clone(n.Text())
	case raw.ByteArray:
		return builtin("bytearray", bytes.Clone(n.Text()))
	case raw.Global:
		module, _ := d.decode(n.At(0)).(string)
		name, _ := d.decode(n.At(1)).(string)
		return Global{module, name}
	case raw.Tuple:
		tuple := make(Tuple, n.Len())
		d.fill(n, tuple, tuple)
		return tuple
	case raw.List:
		list := &List{make([]any, n.Len())}
		d.fill(n, list, list.Items)
		return list
	case raw.Set:
		return d.set(n, "set")
	case raw.FrozenSet:
		return d.set(n, "frozenset")
	case raw.Dict:
		return d.replaced(d.dict(n))
	case raw.Call, raw.New:
		return d.replaced(d.object(n))
	case raw.PersistentID:
		return d.replaced(PersistentID{d.decode(n.At(0))})
	default:
		return nil
	}
}

func builtin(name string, args ...any) *Object {
	return &Object{Class: Global{"builtins", name}, Args: args}
}

// fill decodes a node's items into those of its container.
func (d *decoder) fill(n raw.Node, container any, items []any) {
	d.values[n.ID()] = container
	for i := range items {
		items[i] = d.decode(n.At(i))
	}
}

func (d *decoder) set(n raw.Node, class string) *Object {
	members := &List{make([]any, n.Len())}
	set := builtin(class, members)
	d.fill(n, set, members.Items)
	return set
}

// dict refuses a repeated string key: Python would keep the last, and a loop here would see both.
func (d *decoder) dict(n raw.Node) *Dict {
	dict := &Dict{make([]Entry, n.Len()/2)}
	d.values[n.ID()] = dict
	seen := map[string]bool{}
	for i := range dict.Entries {
		dict.Entries[i] = Entry{d.decode(n.At(2 * i)), d.decode(n.At(2*i + 1))}
		if key, ok := dict.Entries[i].Key.(string); ok && d.err == nil {
			if seen[key] {
				d.err = fmt.Errorf("pickle has a dict with the key %.200q twice", key)
			}
			seen[key] = true
		}
	}
	return dict
}

func (d *decoder) object(n raw.Node) *Object {
	class, args, state := n.Object()
	object := &Object{New: n.Kind() == raw.New}
	d.values[n.ID()] = object
	object.Class = d.decode(class)
	if class.Kind() == raw.Missing {
		object.Class = Global{"copyreg", "__newobj_ex__"}
	}
	object.Args, _ = d.decode(args).(Tuple)
	object.List, _ = d.decode(n.Attached(raw.List)).(*List)
	object.Dict, _ = d.decode(n.Attached(raw.Dict)).(*Dict)
	object.State = d.decode(state)
	return object
}

func (d *decoder) replaced(value any) any {
	if d.replace != nil && d.err == nil {
		value, d.err = d.replace(value)
	}
	return value
}

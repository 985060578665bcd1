// Package pickle reads and writes Python pickles as inert data. Nothing is ever imported or
// called, so a class that we have never heard of is a value like any other.
//
// A pickle is a program for a stack machine: one-byte opcodes, some followed by a little-endian
// operand, from PROTO to STOP. Opcodes push constants, gather the top values into containers, name
// a module's attribute (GLOBAL), call it (REDUCE, NEWOBJ) and set the result's state (BUILD). A
// numbered memo lets one value appear twice, or inside itself. Protocols 2 to 5 are read, less
// out-of-band buffers and the extension registry. Protocol 2 is written, with only the opcodes
// that torch's weights_only loader allows.
//
//	Python                   Go
//	None, bool, float, str   nil, bool, float64, string
//	int                      int, or *big.Int past 64 bits
//	bytes                    []byte (protocol 2 has none, and spells them as a call)
//	tuple, list, dict        Tuple, *List, *Dict
//	class, function          Global
//	anything else            *Object
//
// Lists, dicts and objects keep their identity, so a value may contain itself.
package pickle

import "slices"

// Tuple is a Python tuple.
type Tuple []any

// List is a Python list.
type List struct{ Items []any }

// Global names an attribute of a module, such as a class, a function or torch.bfloat16.
type Global struct{ Module, Name string }

// String returns the dotted name.
func (g Global) String() string { return g.Module + "." + g.Name }

// Object is the recipe for a value that Python would make by calling something.
type Object struct {
	Class any // nearly always a Global
	Args  Tuple
	New   bool  // made by Class.__new__(Class, *Args), not by Class(*Args)
	List  *List // items appended to it, or nil
	Dict  *Dict // items set in it, as in an OrderedDict, or nil
	State any   // usually a *Dict of attributes; nil if there is none
}

// PersistentID stands for a value that is stored outside the pickle.
type PersistentID struct{ ID any }

// Entry is an item of a Dict.
type Entry struct{ Key, Value any }

// Dict is a Python dict: ordered, with keys of any type. Its methods find string keys, by linear
// search. A nil *Dict reads as empty.
type Dict struct{ Entries []Entry }

func (d *Dict) index(key string) int {
	if d == nil {
		return -1
	}
	return slices.IndexFunc(d.Entries, func(e Entry) bool { return e.Key == key })
}

// Get returns a key's value, and whether the key is there.
func (d *Dict) Get(key string) (any, bool) {
	if i := d.index(key); i >= 0 {
		return d.Entries[i].Value, true
	}
	return nil, false
}

// Add appends an entry whose key the caller knows to be new.
func (d *Dict) Add(key, value any) { d.Entries = append(d.Entries, Entry{key, value}) }

// Set replaces a key's value, or adds the key.
func (d *Dict) Set(key string, value any) {
	if i := d.index(key); i >= 0 {
		d.Entries[i].Value = value
		return
	}
	d.Add(key, value)
}

// Delete removes a key if it is there.
func (d *Dict) Delete(key string) {
	if i := d.index(key); i >= 0 {
		d.Entries = slices.Delete(d.Entries, i, i+1)
	}
}

// Clone returns a shallow copy.
func (d *Dict) Clone() *Dict {
	if d == nil {
		return &Dict{}
	}
	return &Dict{slices.Clone(d.Entries)}
}

var (
	orderedDict = Global{"collections", "OrderedDict"}
	defaultDict = Global{"collections", "defaultdict"}
)

// OrderedDict returns a collections.OrderedDict of the items, which may be nil.
func OrderedDict(items *Dict) *Object { return &Object{Class: orderedDict, Dict: items} }

// Namespace returns an argparse.Namespace with the attributes.
func Namespace(attributes *Dict) *Object {
	return &Object{Class: Global{"argparse", "Namespace"}, New: true, State: attributes}
}

// AsDict returns the items of a dict, OrderedDict or defaultdict, or the attributes of any other
// object that has some, such as a Namespace.
func AsDict(value any) (*Dict, bool) {
	if object, ok := value.(*Object); ok {
		switch {
		case object.Dict != nil:
			return object.Dict, true
		case object.Class == orderedDict || object.Class == defaultDict:
			return &Dict{}, true
		}
		value = object.State
	}
	dict, ok := value.(*Dict)
	return dict, ok
}

// Get follows keys through values that AsDict accepts. It reports whether they lead to a T;
// None is not a T of any type.
func Get[T any](value any, keys ...string) (T, bool) {
	for _, key := range keys {
		dict, _ := AsDict(value)
		value, _ = dict.Get(key)
	}
	result, ok := value.(T)
	return result, ok
}

// AsSlice returns the items of a list or tuple.
func AsSlice(value any) ([]any, bool) {
	switch v := value.(type) {
	case Tuple:
		return v, true
	case *List:
		return v.Items, true
	}
	return nil, false
}

// AsInts returns the items of a list or tuple of ints.
func AsInts(value any) ([]int, bool) {
	items, ok := AsSlice(value)
	if !ok {
		return nil, false
	}
	ints := make([]int, len(items))
	for i, item := range items {
		if ints[i], ok = item.(int); !ok {
			return nil, false
		}
	}
	return ints, true
}

// AsFloat returns a float or an int as a float, since Python code mixes them freely.
func AsFloat(value any) (float64, bool) {
	if n, ok := value.(int); ok {
		return float64(n), true
	}
	f, ok := value.(float64)
	return f, ok
}

package pickle

import (
	"errors"
	"fmt"
	"math/big"
	"strings"

	raw "github.com/moeckpt/moeckpt/formats/internal/rawpickle"
)

// maxEncodeDepth exceeds maxDepth because a shared tuple is written out at each use, which can nest deeper than the pickle did.
const maxEncodeDepth = 10_000

// Encode returns a protocol 2 pickle of a value. Beside the types that Decode returns, it takes
// int64, and []any, []int and []string as lists. The same value always gives the same bytes.
// Shared lists, dicts and objects stay shared; tuples and strings are written out each time.
func Encode(value any) ([]byte, error) { return EncodeWith(value, nil) }

// EncodeWith is Encode, but passes a value of any other type to replace, and writes the result.
func EncodeWith(value any, replace func(any) (any, error)) ([]byte, error) {
	e := encoder{Writer: raw.NewWriter(256), replace: replace, memo: map[any]int{}}
	if e.encode(value); e.err != nil {
		return nil, e.err
	}
	return e.Stop(), nil
}

// encoder writes values until the first failure, which sticks in err.
type encoder struct {
	*raw.Writer
	replace func(any) (any, error)
	memo    map[any]int // of the lists, dicts and objects written
	depth   int
	err     error
}

func (e *encoder) encode(value any) {
	if e.err != nil {
		return
	}
	if e.depth++; e.depth <= maxEncodeDepth {
		e.value(value)
	}
	if e.err == nil && (e.depth > maxEncodeDepth || e.Len() >= MaxSize) {
		e.err = fmt.Errorf("cannot pickle a value of over %d bytes or %d levels", MaxSize, maxEncodeDepth)
	}
	e.depth--
}

func (e *encoder) value(value any) {
	switch v := value.(type) {
	case nil:
		e.Op(raw.PushNone)
	case bool:
		e.bool(v)
	case int:
		e.Int(v)
	case int64:
		e.Int(int(v))
	case *big.Int:
		if !e.BigInt(v) {
			e.err = errors.New("cannot pickle an integer of over 255 bytes")
		}
	case float64:
		e.Float(v)
	case string:
		e.String(v)
	case []byte:
		e.bytes(v)
	case Tuple:
		e.tuple(v)
	case []any:
		encodeSlice(e, v)
	case []int:
		encodeSlice(e, v)
	case []string:
		encodeSlice(e, v)
	case Global:
		e.global(v)
	case PersistentID:
		e.encode(v.ID)
		e.Op(raw.AsPersistent)
	case *List, *Dict, *Object:
		e.shared(v)
	default:
		e.foreign(v)
	}
}

func (e *encoder) bool(b bool) {
	if b {
		e.Op(raw.PushTrue)
	} else {
		e.Op(raw.PushFalse)
	}
}

func (e *encoder) bytes(data []byte) {
	var latin1 strings.Builder
	for _, b := range data {
		latin1.WriteRune(rune(b))
	}
	e.call(Global{"_codecs", "encode"}, latin1.String(), "latin1")
}

func (e *encoder) call(function Global, args ...any) {
	e.encode(function)
	e.tuple(args)
	e.Op(raw.Reduce)
}

func (e *encoder) tuple(items []any) { e.Tuple(len(items), func(i int) { e.encode(items[i]) }) }

func encodeSlice[T any](e *encoder, items []T) {
	e.Op(raw.EmptyList)
	e.Batches(raw.Appends, len(items), func(i int) { e.encode(items[i]) })
}

func (e *encoder) global(g Global) {
	if strings.Contains(g.Module, "\n") || strings.Contains(g.Name, "\n") {
		e.err = fmt.Errorf("cannot pickle the name %.200q", g)
	} else if dot := strings.LastIndexByte(g.Name, '.'); dot >= 0 {
		// Protocol 2 cannot name a nested class.
		e.call(Global{"builtins", "getattr"}, Global{g.Module, g.Name[:dot]}, g.Name[dot+1:])
	} else {
		e.Global(g.Module, g.Name)
	}
}

// shared writes a value that has an identity: in full the first time, and from the memo after that.
func (e *encoder) shared(value any) {
	if index, ok := e.memo[value]; ok {
		e.Get(index)
		return
	}
	var parts Object
	switch v := value.(type) {
	case *List:
		parts.List = v
		e.Op(raw.EmptyList)
	case *Dict:
		parts.Dict = v
		e.Op(raw.EmptyDict)
	case *Object:
		parts = *v
		e.construct(v)
	}
	e.memo[value] = e.Put()
	if list := parts.List; list != nil {
		e.Batches(raw.Appends, len(list.Items), func(i int) { e.encode(list.Items[i]) })
	}
	if dict := parts.Dict; dict != nil {
		e.Batches(raw.SetItems, len(dict.Entries), func(i int) {
			e.encode(dict.Entries[i].Key)
			e.encode(dict.Entries[i].Value)
		})
	}
	if parts.State != nil {
		e.encode(parts.State)
		e.Op(raw.Build)
	}
}

func (e *encoder) construct(object *Object) {
	e.encode(object.Class)
	e.tuple(object.Args)
	if object.New {
		e.Op(raw.NewObj)
	} else {
		e.Op(raw.Reduce)
	}
}

func (e *encoder) foreign(value any) {
	if e.replace == nil {
		e.err = fmt.Errorf("cannot pickle a %T", value)
		return
	}
	value, e.err = e.replace(value)
	e.encode(value)
}

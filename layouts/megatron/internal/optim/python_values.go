package optim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// This file builds and takes apart the values that Python pickles.

// dict makes a Python dict of alternating keys and values.
func dict(pairs ...any) *pickle.Dict {
	d := &pickle.Dict{}
	for i := 0; i+1 < len(pairs); i += 2 {
		d.Add(pairs[i], pairs[i+1])
	}
	return d
}

func list(items ...any) *pickle.List { return &pickle.List{Items: items} }

// get follows string keys through dicts, and returns nil where one is missing.
func get(value any, keys ...string) any {
	found, _ := pickle.Get[any](value, keys...)
	return found
}

// items returns those of a list or a tuple, and otherwise nil.
func items(value any) []any {
	all, _ := pickle.AsSlice(value)
	return all
}

// numbered returns the values of a dict's keys that are ints.
func numbered(value any) map[int]any {
	found := map[int]any{}
	if d, _ := pickle.AsDict(value); d != nil {
		for _, entry := range d.Entries {
			if n, ok := entry.Key.(int); ok {
				found[n] = entry.Value
			}
		}
	}
	return found
}

func sortedDict(values map[string]any) *pickle.Dict {
	d := &pickle.Dict{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		d.Add(key, values[key])
	}
	return d
}

// floatTensor makes a small tensor that needs no storage, and that torch's weights_only loader allows.
var floatTensor = pickle.Global{Module: "torch", Name: "FloatTensor"}

// Scalar returns a number, or the value of a tensor with one element.
func Scalar(value any) (float64, error) {
	if made, _ := value.(*pickle.Object); made != nil && made.Class == floatTensor && len(made.Args) == 1 && len(items(made.Args[0])) == 1 {
		value = items(made.Args[0])[0]
	}
	if number, ok := pickle.AsFloat(value); ok {
		return number, nil
	}
	view, ok := value.(tensor.View)
	if !ok || view.Shape.Elements() != 1 {
		return 0, errors.New("it is not a number")
	}
	block, err := shard.Load(shard.StoredView(view), view.DType)
	if err != nil {
		return 0, err
	}
	switch view.DType {
	case tensor.F32:
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(block.Data))), nil
	case tensor.F64:
		return math.Float64frombits(binary.LittleEndian.Uint64(block.Data)), nil
	case tensor.I32:
		return float64(int32(binary.LittleEndian.Uint32(block.Data))), nil
	case tensor.I64:
		return float64(int64(binary.LittleEndian.Uint64(block.Data))), nil
	default:
		return 0, fmt.Errorf("it is %v; want F32, F64, I32 or I64", view.DType)
	}
}

// asText writes a plain value so that equal ones read alike, whether Python had an int or a float, a list or a tuple.
func asText(value any) string {
	if all, isList := pickle.AsSlice(value); isList {
		words := make([]string, len(all))
		for i, item := range all {
			words[i] = asText(item)
		}
		return strings.Join(words, " ")
	}
	switch v := value.(type) {
	case float64:
		if v == math.Trunc(v) && math.Abs(v) < 1<<53 {
			return strconv.FormatFloat(v, 'f', -1, 64)
		}
	case *pickle.Dict:
		var pairs pickle.Tuple
		for _, entry := range v.Entries {
			pairs = append(pairs, entry.Key, entry.Value)
		}
		return asText(pairs)
	}
	return fmt.Sprint(value)
}

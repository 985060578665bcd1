package model

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/pyjson"
)

type direction int

const (
	reading  direction = iota
	updating           // keys are written only where they differ
	creating           // every key is written
)

// Keys ties the keys of a config to variables. When a config is read, each method fills its variable
// from the key; when one is written, it sets the key from the variable.
//
// A key may list several spellings, as "num_experts|num_local_experts". A new config gets the first,
// which should be that of transformers 4, since 5 reads those too.
type Keys struct {
	root, object, defaults *pyjson.Object
	mode                   direction
	err                    *error // the first, shared with the Keys of nested objects
}

func (k *Keys) fail(format string, args ...any) {
	if *k.err == nil {
		*k.err = fmt.Errorf(format, args...)
	}
}

// codec converts between a JSON value and a variable.
type codec[T comparable] struct {
	// want describes the values. It is a function since few are ever shown, and a choice of family makes thousands.
	want   func() string
	decode func(value any) (T, bool)
	// nullable says that null, and a key that is absent and has no default, mean the zero value.
	// Otherwise null means the default, and a key without one is required.
	nullable bool
}

func saying(text string) func() string { return func() string { return text } }

func integers(least, most int, nullable bool) codec[int] {
	want := func() string { return fmt.Sprintf("a whole number from %d to %d", least, most) }
	return codec[int]{want, func(value any) (int, bool) {
		n, ok := asFloat(value)
		return int(n), ok && n == math.Trunc(n) && n >= float64(least) && n <= float64(most)
	}, nullable}
}

func floats(nullable bool) codec[float64] {
	return codec[float64]{saying("a finite number above 0"), func(value any) (float64, bool) {
		n, ok := asFloat(value)
		return n, ok && finite("", n) == nil && (n > 0 || nullable)
	}, nullable}
}

var (
	booleans = codec[bool]{saying("true or false"), func(value any) (bool, bool) {
		n, isNumber := asFloat(value)
		return value == true || n != 0, isNumber || value == true || value == false
	}, true}
	texts = codec[string]{saying("a string"), func(value any) (string, bool) {
		text, ok := value.(string)
		return text, ok
	}, true}
)

func asFloat(value any) (float64, bool) {
	number, ok := value.(json.Number)
	if !ok {
		return 0, false
	}
	n, err := number.Float64()
	return n, err == nil
}

// get returns the value of a key, or its default.
func get[T comparable](k *Keys, key string, c codec[T]) T {
	var result T
	var found string
	for spelling := range strings.SplitSeq(key, "|") {
		value, present := k.object.Get(spelling)
		if !present || value == nil && (!c.nullable || found != "") {
			continue
		}
		decoded, ok := c.decode(value)
		if !ok && value != nil {
			k.fail("%s is %s; want %s", spelling, pyjson.Show(value), c.want())
			return result
		}
		if found != "" && decoded != result {
			k.fail("%s is %v, but its other spelling %s is %v", found, result, spelling, decoded)
		}
		result, found = decoded, spelling
	}
	if found != "" {
		return result
	}
	first, _, _ := strings.Cut(key, "|")
	value := k.defaults.Value(first)
	result, ok := c.decode(value)
	if !ok && !c.nullable {
		k.fail("%s is missing; want %s", first, c.want())
	}
	return result
}

// put sets every spelling that the config has, or else the first.
func (k *Keys) put(key string, value any) {
	spellings := strings.Split(key, "|")
	for i, spelling := range spellings {
		if k.object.Has(spelling) || i == 0 && !slices.ContainsFunc(spellings, k.object.Has) {
			k.object.Set(spelling, value)
		}
	}
}

// bind ties a key to a variable, and reports whether it wrote the key.
func bind[T comparable](k *Keys, key string, variable *T, c codec[T]) bool {
	current := get(k, key, c)
	if k.mode == reading {
		*variable = current
	} else if k.mode == creating || current != *variable {
		k.put(key, *variable)
		return true
	}
	return false
}

// bindOptional is bind for a key that is null when its variable is 0.
func bindOptional[T int | float64](k *Keys, key string, variable *T, c codec[T]) {
	if bind(k, key, variable, c) && *variable == 0 {
		k.put(key, nil)
	}
}

// Size ties a key to a size of at least 1.
func (k *Keys) Size(key string, size *int) { bind(k, key, size, integers(1, maxSize, false)) }

// Count ties a key to a number that may be 0.
func (k *Keys) Count(key string, count *int) { bind(k, key, count, integers(0, maxSize, true)) }

// Optional ties a key that may be null to a number that is then 0.
func (k *Keys) Optional(key string, n *int) { bindOptional(k, key, n, integers(0, maxLength, true)) }

// Float ties a key to a number above 0.
func (k *Keys) Float(key string, n *float64) { bind(k, key, n, floats(false)) }

// Bool ties a key to one or more flags.
func (k *Keys) Bool(key string, flag *bool, more ...*bool) {
	bind(k, key, flag, booleans)
	for _, other := range more {
		*other = *flag
	}
}

// Require refuses a config that gives the key a value other than those listed. New configs get the first.
func (k *Keys) Require(key string, allowed ...any) {
	if k.mode == creating {
		k.put(key, allowed[0])
	}
	k.refuseOthers(key, allowed...)
}

func (k *Keys) refuseOthers(key string, allowed ...any) {
	value := k.object.Value(key)
	number, isNumber := asFloat(value)
	matches := func(want any) bool {
		wantNumber, ok := asFloat(pyjson.From(want))
		return value == want || isNumber && ok && number == wantNumber
	}
	if value != nil && !slices.ContainsFunc(allowed, matches) {
		k.fail("%s is %s, which is not supported for this family; want %s", key, pyjson.Show(value), strings.Join(lists.Convert(allowed, pyjson.Show), " or "))
	}
}

// Derived writes a key that follows from the others, and is never read.
func (k *Keys) Derived(key string, value int) {
	if has := k.object.Has(key); k.mode == creating || k.mode == updating && has {
		k.put(key, value)
	}
}

// sizeOr ties a key to a size that is fallback if the key is null or has no default.
func (k *Keys) sizeOr(key string, size *int, fallback int) {
	current := get(k, key, integers(1, maxSize, true))
	if current == 0 {
		current = fallback
	}
	if k.mode == reading {
		*size = current
	} else if k.mode == creating || current != *size {
		k.put(key, *size)
	}
}

// toggle ties a key to a setting that is either on or its zero value.
func toggle[T comparable](k *Keys, key string, setting *T, on T) {
	isOn := *setting == on
	k.Bool(key, &isOn)
	var off T
	if *setting = off; isOn {
		*setting = on
	}
}

// list returns the items under a key, and whether the config has a list there.
func list[T comparable](k *Keys, key string, c codec[T]) ([]T, bool) {
	value := k.object.Value(key)
	items, isList := value.([]any)
	if value != nil && !isList || len(items) > MaxLayers {
		k.fail("%s is %s; want a list of at most %d items", key, pyjson.Show(value), MaxLayers)
		return nil, false
	}
	return lists.Convert(items, func(item any) T {
		decoded, ok := c.decode(item)
		if !ok {
			k.fail("%s has %s; want %s", key, pyjson.Show(item), c.want())
		}
		return decoded
	}), isList
}

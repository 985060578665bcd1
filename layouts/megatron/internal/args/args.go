// Package args owns Megatron's settings as values: reading those that a checkpoint records (args.go),
// gathering them with their flags for writing (settings.go), and what each key means to us (keys.go).
package args

import (
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
)

// Limits on what args may claim, so that nothing large is built on their word alone.
const (
	MaxLayers  = 1 << 9
	MaxHeads   = 1 << 9
	MaxExperts = 1 << 19 // in all layers together
	MaxSize    = 1 << 24
	MaxLength  = 1 << 40
	maxArgs    = 1 << 12
	// One arg, and all together, are copied only up to this many items. Blends of data sets are the largest.
	maxArgItems, maxAllItems = 1 << 13, 1 << 16
)

// Origin says what kind of program a set of args comes from, and so what its keys are.
type Origin int

// The origins.
const (
	OfRun    Origin = iota // a run's flags, of which most are not about the model
	OfModel                // a model's settings alone, as Megatron-Bridge saves them
	OfConfig               // the keys of a Hugging Face config that a converter copied, and no run has read
)

// Args are the settings that a checkpoint records. None and absence mean the same. A method that
// finds a bad value returns a harmless one, and keeps the first such fault in Err.
type Args struct {
	File     string
	Origin   Origin
	Values   map[string]any
	Err      error
	Warnings []string
}

// New returns the attributes of an argparse.Namespace, which may be nil.
func New(file string, namespace any) *Args {
	a := &Args{File: file, Values: map[string]any{}}
	if dict, _ := pickle.AsDict(namespace); dict != nil {
		if len(dict.Entries) > maxArgs {
			a.Failf("%d args; the limit is %d", len(dict.Entries), maxArgs)
		}
		for _, entry := range dict.Entries {
			if key, ok := entry.Key.(string); ok {
				a.Values[key] = entry.Value
			}
		}
	}
	return a
}

// Failf sets Err, unless it is set.
func (a *Args) Failf(format string, values ...any) {
	if a.Err == nil {
		a.Err = fmt.Errorf("%s: %s", a.File, fmt.Sprintf(format, values...))
	}
}

// Warnf adds a warning, unless it is there.
func (a *Args) Warnf(format string, values ...any) {
	if warning := fmt.Sprintf(format, values...); !slices.Contains(a.Warnings, warning) {
		a.Warnings = append(a.Warnings, warning)
	}
}

// Reject fails because of a key's value.
func (a *Args) Reject(key, want string) { a.Failf("%s is %s; want %s", key, Show(a.Values[key]), want) }

// Has reports whether a setting is not None.
func (a *Args) Has(key string) bool { return a.Values[key] != nil }

// Knows reports whether the program that wrote the args has the setting, even if it was left unset.
func (a *Args) Knows(key string) bool {
	_, ok := a.Values[key]
	return ok
}

// On reports whether Python would take the value for true.
func (a *Args) On(key string) bool {
	switch v := a.Values[key].(type) {
	case nil:
		return false
	case bool:
		return v
	case string:
		return v != ""
	}
	if items, ok := pickle.AsSlice(a.Values[key]); ok {
		return len(items) > 0
	}
	number, ok := pickle.AsFloat(a.Values[key])
	return !ok || number != 0
}

// Size returns a count of at most limit, or fallback if it is unset or 0.
func (a *Args) Size(key string, fallback, limit int) int {
	if !a.On(key) {
		return fallback
	}
	n, ok := a.Values[key].(int)
	if !ok || n < 1 || n > limit {
		a.Reject(key, fmt.Sprint("a whole number from 1 to ", limit))
		return 1
	}
	return n
}

// Need returns a count that has no default.
func (a *Args) Need(key string, limit int) int {
	if !a.On(key) {
		a.Failf("%s is not recorded", key)
	}
	return a.Size(key, 1, limit)
}

// Number returns a setting that is not negative, or fallback if it is unset.
func (a *Args) Number(key string, fallback float64) float64 {
	if !a.Has(key) {
		return fallback
	}
	number, ok := pickle.AsFloat(a.Values[key])
	if !ok || math.IsNaN(number) || math.IsInf(number, 0) || number < 0 {
		a.Reject(key, "a finite number that is not negative")
		return fallback
	}
	return number
}

// Text returns a string, or fallback if it is unset.
func (a *Args) Text(key, fallback string) string {
	text, ok := a.Values[key].(string)
	if ok {
		return text
	}
	if a.Has(key) {
		a.Reject(key, "a string")
	}
	return fallback
}

// Pattern reads a setting that is a 0 or 1 for each layer, or a period that rule expands.
func (a *Args) Pattern(key string, layers int, unset bool, rule func(layer, period int) bool) []bool {
	marks := make([]bool, layers)
	list, isList := pickle.AsInts(a.Values[key])
	if isList && len(list) != layers {
		a.Failf("%s has %d entries for %d layers", key, len(list), layers)
		return marks
	}
	for i := range marks {
		switch {
		case isList:
			marks[i] = list[i] != 0
		case a.On(key):
			marks[i] = rule(i, a.Size(key, 1, MaxSize))
		default:
			marks[i] = unset
		}
	}
	return marks
}

// Show writes a value for a message. Containers may be huge or cyclic, so they are only named.
func Show(value any) string {
	switch v := value.(type) {
	case nil:
		return "None"
	case string:
		return fmt.Sprintf("%.60q", v)
	case bool, int, float64:
		return fmt.Sprint(v)
	}
	return "a list or an object"
}

// Plain returns the args that are safe to write again: small ones that hold no object. Another release
// may not know an enum's class, and loading an object can run code.
func (a *Args) Plain() map[string]any {
	kept, left := map[string]any{}, maxAllItems
	for _, key := range slices.Sorted(maps.Keys(a.Values)) {
		allowed := min(left, maxArgItems)
		if budget := allowed; isPlain(a.Values[key], &budget) {
			kept[key], left = a.Values[key], left-(allowed-budget)
		}
	}
	return kept
}

func isPlain(value any, budget *int) bool {
	if *budget--; *budget < 0 {
		return false
	}
	switch v := value.(type) {
	case nil, bool, int, float64:
		return true
	case string:
		*budget -= len(v) / 64
		return *budget >= 0
	case pickle.Global:
		return v.Module == "torch" && dtypeName.MatchString(v.Name)
	case *pickle.Dict:
		for _, entry := range v.Entries {
			if !isPlain(entry.Key, budget) || !isPlain(entry.Value, budget) {
				return false
			}
		}
		return true
	}
	items, ok := pickle.AsSlice(value)
	for i := 0; ok && i < len(items); i++ {
		ok = isPlain(items[i], budget)
	}
	return ok
}

var dtypeName = regexp.MustCompile(`^(b?float|u?int)\d+(_e\dm\d(fn)?)?$`)

// FromPlain converts a scalar or a list, as JSON and YAML decoders give them. Maps are not kept.
func FromPlain(value any) (any, bool) {
	switch v := value.(type) {
	case bool, int, float64, string:
		return v, true
	case []any:
		list := &pickle.List{}
		for _, item := range v {
			converted, ok := FromPlain(item)
			if !ok {
				return nil, false
			}
			list.Items = append(list.Items, converted)
		}
		return list, true
	}
	return nil, false
}

// Merged returns the union of the maps, in which later ones win.
func Merged(layers ...map[string]any) map[string]any {
	values := map[string]any{}
	for _, layer := range layers {
		maps.Copy(values, layer)
	}
	return values
}

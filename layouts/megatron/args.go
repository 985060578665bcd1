package megatron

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
	maxLayers  = 1 << 9
	maxHeads   = 1 << 9
	maxExperts = 1 << 19 // in all layers together
	maxSize    = 1 << 24
	maxLength  = 1 << 40
	maxArgs    = 1 << 12
	// One arg, and all together, are copied only up to this many items. Blends of data sets are the largest.
	maxArgItems, maxAllItems = 1 << 13, 1 << 16
)

// args are the settings that a checkpoint records. None and absence mean the same. The first value
// that is not what it should be sticks in err, and its reader returns something harmless.
type args struct {
	file   string
	values map[string]any
	// bridge says that they are the model section of Megatron-Bridge's run_config.yaml.
	bridge bool
	err    error
}

func newArgs(file string, namespace any) *args {
	a := &args{file: file, values: map[string]any{}}
	if dict, _ := pickle.AsDict(namespace); dict != nil {
		if len(dict.Entries) > maxArgs {
			a.failf("%d args; the limit is %d", len(dict.Entries), maxArgs)
		}
		for _, entry := range dict.Entries {
			if key, ok := entry.Key.(string); ok {
				a.values[key] = entry.Value
			}
		}
	}
	return a
}

func (a *args) failf(format string, values ...any) {
	if a.err == nil {
		a.err = fmt.Errorf("%s: %s", a.file, fmt.Sprintf(format, values...))
	}
}

func (a *args) reject(key, want string) { a.failf("%s is %s; want %s", key, show(a.values[key]), want) }

func (a *args) has(key string) bool { return a.values[key] != nil }

// knows reports whether the program that wrote the args has the setting, even if it was left unset.
func (a *args) knows(key string) bool {
	_, ok := a.values[key]
	return ok
}

// on reports whether Python would take the value for true.
func (a *args) on(key string) bool {
	switch v := a.values[key].(type) {
	case nil:
		return false
	case bool:
		return v
	case string:
		return v != ""
	}
	if items, ok := pickle.AsSlice(a.values[key]); ok {
		return len(items) > 0
	}
	number, ok := pickle.AsFloat(a.values[key])
	return !ok || number != 0
}

// size returns a count of at most limit, or fallback if it is unset or 0.
func (a *args) size(key string, fallback, limit int) int {
	if !a.on(key) {
		return fallback
	}
	n, ok := a.values[key].(int)
	if !ok || n < 1 || n > limit {
		a.reject(key, fmt.Sprint("a whole number from 1 to ", limit))
		return 1
	}
	return n
}

// need returns a count that has no default.
func (a *args) need(key string, limit int) int {
	if !a.on(key) {
		a.failf("%s is not recorded", key)
	}
	return a.size(key, 1, limit)
}

func (a *args) number(key string, fallback float64) float64 {
	if !a.has(key) {
		return fallback
	}
	number, ok := pickle.AsFloat(a.values[key])
	if !ok || math.IsNaN(number) || math.IsInf(number, 0) || number < 0 {
		a.reject(key, "a finite number that is not negative")
		return fallback
	}
	return number
}

func (a *args) text(key, fallback string) string {
	text, ok := a.values[key].(string)
	if ok {
		return text
	}
	if a.has(key) {
		a.reject(key, "a string")
	}
	return fallback
}

// pattern reads a setting that is a 0 or 1 for each layer, or a period that rule expands.
func (a *args) pattern(key string, layers int, unset bool, rule func(layer, period int) bool) []bool {
	marks := make([]bool, layers)
	list, isList := pickle.AsInts(a.values[key])
	if isList && len(list) != layers {
		a.failf("%s has %d entries for %d layers", key, len(list), layers)
		return marks
	}
	for i := range marks {
		switch {
		case isList:
			marks[i] = list[i] != 0
		case a.on(key):
			marks[i] = rule(i, a.size(key, 1, maxSize))
		default:
			marks[i] = unset
		}
	}
	return marks
}

// show writes a value for a message. Containers may be huge or cyclic, so they are only named.
func show(value any) string {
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

// plain returns the args that are small and load without calling anything. Another release may not
// know an enum's class, and a hostile object must not pass through us.
func (a *args) plain() map[string]any {
	kept, left := map[string]any{}, maxAllItems
	for _, key := range slices.Sorted(maps.Keys(a.values)) {
		allowed := min(left, maxArgItems)
		if budget := allowed; isPlain(a.values[key], &budget) {
			kept[key], left = a.values[key], left-(allowed-budget)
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

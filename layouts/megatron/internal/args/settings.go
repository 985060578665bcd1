package args

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
)

// Settings gather a checkpoint's args and the flags that would give them. Settings that are off are
// recorded too, so that they replace what the source's args said.
type Settings struct {
	Values map[string]any
	Flags  []string
}

// Add records a setting whose flag is spelled like its key.
func (s *Settings) Add(key string, value any) {
	s.Record(key, value)
	s.Flag(FlagName(key), value)
}

// FlagName spells a key as a flag.
func FlagName(key string) string { return "--" + strings.ReplaceAll(key, "_", "-") }

// AddUnless leaves out the flag of a setting that has its default value.
func (s *Settings) AddUnless(key string, value, standard any) {
	if value == standard {
		s.Record(key, value)
	} else {
		s.Add(key, value)
	}
}

// Record sets an arg, and adds no flag.
func (s *Settings) Record(key string, value any) {
	if s.Values == nil {
		s.Values = map[string]any{}
	}
	if list, ok := value.([]int); ok {
		items := make([]any, len(list))
		for i, n := range list {
			items[i] = n
		}
		value = &pickle.List{Items: items}
	}
	s.Values[key] = value
}

// Flag adds a flag, unless its value is None or false, and sets no arg.
func (s *Settings) Flag(name string, value any) {
	switch v := value.(type) {
	case nil:
	case bool:
		if v {
			s.Flags = append(s.Flags, name)
		}
	case []int:
		s.Flag(name, strings.ReplaceAll(fmt.Sprint(v), " ", ","))
	default:
		s.Flags = append(s.Flags, name+" "+shellQuote(fmt.Sprint(v)))
	}
}

var shellSafe = regexp.MustCompile(`^[\w.,+-]+$`)

func shellQuote(word string) string {
	if shellSafe.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// Namespace returns the args, laid over others that it inherits.
func (s *Settings) Namespace(inherited map[string]any) *pickle.Object {
	values, dict := Merged(inherited, s.Values), &pickle.Dict{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		dict.Add(key, values[key])
	}
	return pickle.Namespace(dict)
}

// If returns the value, or None.
func If(set bool, value any) any { return cond.Pick(set, value, nil) }

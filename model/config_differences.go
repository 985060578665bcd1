package model

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// Differences lists the settings in which c differs from other, as in "norm_topk_prob is true, not false".
// It needs no family. It passes over keys that never change a model's function, and over the ways in
// which transformers 4 and 5 spell the same thing.
func (c *Config) Differences(other *Config) []string {
	own, others := c.settings(), other.settings()
	all := maps.Clone(own)
	maps.Copy(all, others)
	var differences []string
	for _, key := range slices.Sorted(maps.Keys(all)) {
		switch is, was := own[key], others[key]; {
		case is == was:
		case is == "":
			differences = append(differences, fmt.Sprintf("%s is unset, not %.60s", key, was))
		case was == "":
			differences = append(differences, fmt.Sprintf("%s is %.60s, not unset", key, is))
		default:
			differences = append(differences, fmt.Sprintf("%s is %.60s, not %.60s", key, is, was))
		}
	}
	return differences
}

// ropeSpellings gives each RoPE setting the path that it has in transformers 4.
var ropeSpellings = strings.NewReplacer(
	"rope_parameters.rope_theta", "rope_theta", "rope_scaling.rope_theta", "rope_theta",
	"rope_parameters.partial_rotary_factor", "partial_rotary_factor", "rope_scaling.partial_rotary_factor", "partial_rotary_factor",
	"rope_parameters.type", "rope_scaling.rope_type", "rope_scaling.type", "rope_scaling.rope_type",
	"rope_parameters.", "rope_scaling.",
)

// settings returns each value that may matter, under a path such as "rope_scaling.factor".
func (c *Config) settings() map[string]string {
	flat := map[string]string{}
	var add func(prefix string, settings *pyjson.Object)
	add = func(prefix string, settings *pyjson.Object) {
		for _, key := range settings.Keys() {
			value, path := settings.Value(key), ropeSpellings.Replace(prefix+key)
			if nested, isObject := value.(*pyjson.Object); isObject && !isHarmless(key) {
				add(strings.TrimPrefix(path+".", "text_config."), nested)
			} else if value != nil && !isHarmless(key) && (value != "default" || !strings.HasSuffix(path, "rope_type")) {
				flat[path] = fmt.Sprint(canonical(pyjson.ToGo(value)))
			}
		}
	}
	add("", c.root)
	return flat
}

// canonical makes 10000 and 10000.0 print alike.
func canonical(value any) any {
	switch v := value.(type) {
	case float64:
		if v == float64(int(v)) {
			return int(v)
		}
	case string:
		return fmt.Sprintf("%q", v)
	case []any:
		return lists.Convert(v, canonical)
	}
	return value
}

package model

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// Equal reports whether two normalised Specs are the same.
func (s *Spec) Equal(other *Spec) bool {
	if !slices.Equal(s.Layers, other.Layers) || !slices.Equal(s.MTP, other.MTP) {
		return false
	}
	rest := *other
	rest.Layers, rest.MTP = s.Layers, s.MTP // DeepEqual would tell an empty list from none.
	return reflect.DeepEqual(s, &rest)
}

// Differences lists the settings in which s differs from other, each once, as in
// "Layers[0].MoE.Experts is 8, not 16".
func (s *Spec) Differences(other *Spec) []string {
	var differences []string
	seen := map[string]bool{}
	var walk func(path, field string, a, b reflect.Value)
	walk = func(path, field string, a, b reflect.Value) {
		switch a.Kind() {
		case reflect.Struct:
			for i := range a.NumField() {
				if own, others := a.Field(i), b.Field(i); own.Kind() == reflect.Slice || !own.Equal(others) {
					name := "." + a.Type().Field(i).Name
					walk(path+name, field+name, own, others)
				}
			}
		case reflect.Slice:
			own, others := a.Interface().([]Layer), b.Interface().([]Layer)
			if len(own) != len(others) {
				walk(path+" count", field, reflect.ValueOf(len(own)), reflect.ValueOf(len(others)))
			}
			for i := range min(len(own), len(others)) {
				// Reflection is slow, and most layers repeat the one before.
				if own[i] != others[i] && (i == 0 || own[i] != own[i-1] || others[i] != others[i-1]) {
					walk(fmt.Sprintf("%s[%d]", path, i), field, a.Index(i), b.Index(i))
				}
			}
		default:
			if !seen[field] {
				seen[field] = true
				differences = append(differences, fmt.Sprintf("%s is %#v, not %#v%s", path[1:], a, b, keyNote(field)))
			}
		}
	}
	walk("", "", reflect.ValueOf(*s), reflect.ValueOf(*other))
	return differences
}

// usualKeys gives the config key of the settings that are most often lost.
var usualKeys = map[string]string{
	".NormEps":                        "rms_norm_eps",
	".Layers.Attention.Bidirectional": "is_causal",
	".Layers.Attention.Window":        "sliding_window",
	".Layers.Attention.Rope.Theta":    "rope_theta",
	".Layers.Attention.Rope.Scaling":  "rope_scaling",
	".Layers.MoE.Router.TopK":         "num_experts_per_tok",
	".Layers.MoE.Router.Renormalise":  "norm_topk_prob",
	".Layers.MoE.Router.Scale":        "routed_scaling_factor",
}

func keyNote(field string) string {
	field = strings.Replace(field, ".MTP.", ".Layers.", 1)
	for setting, key := range usualKeys {
		if strings.HasPrefix(field+".", setting+".") {
			return " (" + key + ")"
		}
	}
	return ""
}

package model

import (
	"fmt"
	"path"
	"slices"
)

// Drop returns the model without the tensors whose Hugging Face names match a glob, and those names.
// Carried tensors can go, and so can multi-token-prediction layers, each as a whole; the glob
// "mtp.*" stands for them all. The rest of the model cannot do without any of its tensors.
func (m *Model) Drop(glob string) (*Model, []string, error) {
	if _, err := path.Match(glob, ""); err != nil {
		return nil, nil, fmt.Errorf("--drop %q: %w", glob, err)
	}
	matches := func(name string) bool {
		matched, _ := path.Match(glob, name)
		return matched
	}
	edited := m.clone()
	var dropped []string
	if m.Spec != nil {
		var err error
		names, all := m.names(), matches("mtp.") || matches("mtp")
		if dropped, err = edited.dropMTP(names, matches, all); err != nil {
			return nil, nil, fmt.Errorf("--drop %q %w", glob, err)
		}
		// What is carried in a prediction layer goes with the layer.
		if byName := matches; all || len(dropped) > 0 {
			matches = func(name string) bool {
				return byName(name) || names.LayerOf(name) >= len(m.Spec.Layers)+len(edited.Spec.MTP)
			}
		}
	}
	for _, name := range m.Carried {
		if matches(name) {
			dropped = append(dropped, name)
			delete(edited.Values, name)
		}
	}
	if len(dropped) == 0 {
		return nil, nil, fmt.Errorf("--drop %q matches no tensor; it takes Hugging Face names, such as 'vision_model.*'", glob)
	}
	edited.Carried = slices.DeleteFunc(edited.Carried, matches)
	return edited, dropped, nil
}

// dropMTP removes all prediction layers, or those from the first that matches on.
func (m *Model) dropMTP(names Names, matches func(name string) bool, all bool) ([]string, error) {
	depth := len(m.Spec.Layers)
	kept, layer := depth+len(m.Spec.MTP), 0
	var dropped []string
	var spared string // a tensor of the layer that does not match
	for t := range names.Tensors(m.Spec) {
		if t.Presence != Copy && t.Param.Layer != layer { // a copy belongs to the layer that it follows
			if layer = t.Param.Layer; len(dropped) == 0 {
				spared = ""
			}
		}
		switch {
		case t.Presence == Copy && !m.writes(t):
		case !matches(t.Name) && (!all || layer < depth):
			spared = t.Name
		case layer < depth:
			return nil, fmt.Errorf("matches %s, which the model needs", t.Name)
		default:
			kept, dropped = min(kept, layer), append(dropped, t.Name)
		}
	}
	if len(dropped) == 0 {
		return nil, nil
	}
	if spared != "" {
		return nil, fmt.Errorf("matches %s but not %s; to drop multi-token prediction, use 'mtp.*'", dropped[0], spared)
	}
	spec := m.Spec.Clone()
	spec.MTP = spec.MTP[:kept-depth]
	return dropped, m.reshape(spec)
}

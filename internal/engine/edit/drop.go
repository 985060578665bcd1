package edit

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func (m *Result) drop(glob string, src *source.Checkpoint) error {
	sizes := m.publishedSizes()
	next, names, err := m.Drop(glob)
	if err != nil {
		matches := func(name string) bool {
			matched, _ := path.Match(glob, name) // A bad glob matches nothing.
			return matched
		}
		if slices.ContainsFunc(m.leftOut(src), matches) && !slices.ContainsFunc(slices.Collect(maps.Keys(sizes)), matches) {
			return nil // What was asked for has been done.
		}
		if matches("mtp.") && src.AnnouncedMTP() && len(m.Spec.MTP) == 0 {
			return nil // The layers were never saved.
		}
		return err
	}
	for _, name := range names {
		m.Dropped = append(m.Dropped, layouts.Omission{Rule: "--drop " + glob, Name: name, Bytes: sizes[name]})
		src.Warnings = slices.DeleteFunc(src.Warnings, func(warning string) bool { return strings.HasPrefix(warning, name+" ") })
	}
	return m.become(next, nil)
}

// leftOut names what is already left out as a whole, unlike a tensor that loses only its padding.
func (m *Result) leftOut(src *source.Checkpoint) (names []string) {
	used := map[string]bool{}
	for _, view := range src.Tensors {
		used[view.Name] = true
	}
	for _, omitted := range src.Omitted {
		if !used[omitted.Name] {
			names = append(names, omitted.Name)
		}
	}
	for _, dropped := range m.Dropped {
		names = append(names, dropped.Name)
	}
	return names
}

// publishedSizes gives the bytes of each tensor, scales included, under its Hugging Face name.
func (m *Result) publishedSizes() map[string]int64 {
	sizes := map[string]int64{}
	for _, name := range m.Carried {
		sizes[name] = sizeOf(m.Values[name])
	}
	if m.Spec == nil {
		return sizes
	}
	var names model.Names
	if m.Config != nil {
		names, _ = m.Config.Names() // A config that gave a Spec has a family.
	}
	states := model.States()
	for t := range names.Tensors(m.Spec) {
		if m.Values[t.Name] != nil {
			continue // carried in place of a copy
		}
		for _, t.Param.State = range states {
			sizes[t.Name] += sizeOf(m.Values[t.Param.String()])
		}
	}
	return sizes
}

func sizeOf(value shard.Value) int64 {
	if value == nil {
		return 0
	}
	return tensor.Info{DType: value.DType(), Shape: value.Shape()}.Size()
}

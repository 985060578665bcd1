package rules

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/pickled"
	"github.com/moeckpt/moeckpt/tensor"
)

// image lays out a rank's file.
func (l *Layout) image(tensors []tensor.Info) (formats.Image, error) {
	if l.file.isSafetensors() {
		return safetensors.Image(tensors, map[string]string{"format": "pt"})
	}
	entries := &pickle.Dict{}
	for i, info := range tensors {
		entries.Add(info.Name, torchzip.Tensor(i))
	}
	var root any = pickle.OrderedDict(entries)
	if l.under != "" {
		root = &pickle.Dict{Entries: []pickle.Entry{{Key: l.under, Value: root}}}
	}
	return torchzip.Image(root, tensors)
}

// readFile returns the tensors of a rank's file, and accounts for what else is in it.
func (l *Layout) readFile(file tensor.File) ([]tensor.View, []layouts.Omission, error) {
	if l.file.isSafetensors() {
		header, err := safetensors.Read(file)
		if err != nil {
			return nil, nil, err
		}
		return header.Tensors, nil, nil
	}
	root, err := torchzip.Read(file)
	if err != nil {
		return nil, nil, err
	}
	state, ok := pickle.AsDict(root)
	var omitted []layouts.Omission
	if ok && l.under != "" {
		omitted = l.besideStateDict(file, state)
		inner, _ := state.Get(l.under)
		state, ok = pickle.AsDict(inner)
	}
	if !ok {
		return nil, nil, fmt.Errorf("%s: there is no state dict under %s, where %s expects one", file.Name(), cmp.Or(l.under, "the top level"), l.name)
	}
	var views []tensor.View
	for _, entry := range state.Entries {
		view, isTensor := entry.Value.(tensor.View)
		name, isName := entry.Key.(string)
		switch {
		case isTensor && isName:
			view.Name = name
			views = append(views, view)
		case pickled.TensorBytes(entry.Value, map[any]bool{}) > 0:
			return nil, nil, fmt.Errorf("%s: the entry %q is not a named tensor, but holds some; if it is the state dict, name it with `under` in %s", file.Name(), name, l.name)
		default:
			omitted = append(omitted, layouts.Omission{Rule: "not a tensor", Name: file.Name() + ": " + name})
		}
	}
	return views, omitted, nil
}

func (l *Layout) besideStateDict(file tensor.File, root *pickle.Dict) []layouts.Omission {
	var omitted []layouts.Omission
	for _, entry := range root.Entries {
		if key, _ := entry.Key.(string); key != l.under {
			omission := layouts.Omission{Rule: "training state", Name: file.Name() + ": " + key, Bytes: pickled.TensorBytes(entry.Value, map[any]bool{})}
			if strings.Contains(strings.ToLower(key), "optim") && omission.Bytes > 0 {
				omission.Rule, omission.Optimizer = omit.OptimizerState, true
			}
			omitted = append(omitted, omission)
		}
	}
	return omitted
}

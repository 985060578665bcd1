package source

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/layouts/rules"
)

// LookupLayout finds what --from or --to names: a registered layout, a built-in rule file, or a path to one.
func LookupLayout(name string) (layouts.Layout, error) {
	extension := strings.ToLower(filepath.Ext(name))
	if extension == ".yaml" || extension == ".yml" || slices.Contains(rules.Builtins(), strings.ToLower(name)) {
		layout, err := rules.Load(name)
		if err != nil {
			return nil, err
		}
		return layout, nil
	}
	return layouts.Lookup(name, rules.Builtins()...)
}

func chooseLayout(dir layouts.Dir, from string, m *manifest.Manifest) (layouts.Layout, error) {
	switch {
	case from != "":
		return LookupLayout(from)
	case m != nil && m.Rules != "":
		layout, err := rules.Parse(m.Layout, []byte(m.Rules))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", dir.Path(manifest.Name), err)
		}
		return layout, nil
	}
	if layout := detect(dir, m); layout != nil {
		return layout, nil
	}
	if below := checkpointsBelow(dir); len(below) > 0 {
		return nil, fmt.Errorf("%s is no checkpoint that moeckpt knows, but there are some below it; name one: %s", dir.Path("."), strings.Join(below, ", "))
	}
	return nil, fmt.Errorf("%s is no checkpoint that moeckpt knows: it has no weights of Hugging Face, Megatron, nanotron or FSDP; "+
		"for your own layout, give its rule file with --from", dir.Path("."))
}

func detect(dir layouts.Dir, m *manifest.Manifest) layouts.Layout {
	if swiftExported(dir) {
		return hf.Published
	}
	for _, layout := range detectionOrder(m) {
		if layout.Detect(dir) {
			return layout
		}
	}
	return nil
}

// detectionOrder puts Hugging Face last, because other layouts may keep safetensors files too, and a
// trainer may have saved into a model's directory. Within its kind, the layout that wrote m comes first.
func detectionOrder(m *manifest.Manifest) []layouts.Layout {
	training := slices.DeleteFunc(layouts.All(), func(l layouts.Layout) bool { return l.Traits().Published })
	// FSDP's container is also Megatron's, which takes any such directory for a damaged one of its own.
	if i := slices.IndexFunc(training, func(l layouts.Layout) bool { return l.Traits().ReadOnly }); i > 0 {
		training = slices.Concat(training[i:i+1], training[:i], training[i+1:])
	}
	published := []layouts.Layout{hf.Published}
	if m != nil {
		if written, err := layouts.Lookup(m.Layout); err == nil && written.Traits().Published {
			published = slices.Insert(published, 0, written)
		} else if err == nil {
			training = slices.Insert(training, 0, written)
		}
	}
	return append(training, published...)
}

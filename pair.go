package moeckpt

import (
	"context"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
)

// A pair holds one or two checkpoints whose tensors go by the same names.
type pair []*Checkpoint

func (p pair) close() {
	for _, c := range p {
		c.Close()
	}
}

func openPair(ctx context.Context, a, b string, o OpenOptions) (pair, error) {
	paths := []string{a}
	if b != "" {
		paths = append(paths, b)
	}
	options, err := optionsForEach(paths, o)
	if err != nil {
		return nil, err
	}
	var p pair
	for i, path := range paths {
		c, err := Open(ctx, path, options[i])
		if err != nil {
			return p, err
		}
		p = append(p, c)
	}
	// A state dict that came from a rule file is compared under the other side's stored names.
	if slices.ContainsFunc(p, func(c *Checkpoint) bool { return c.layout.Traits().Plain }) &&
		slices.ContainsFunc(p, func(c *Checkpoint) bool { return c.Model.Spec == nil }) {
		for i, path := range paths {
			plain, err := openFlat(ctx, path, options[i])
			if err != nil {
				return p, err
			}
			p[i].Close()
			p[i] = plain
		}
	}
	return p, nil
}

// optionsForEach keeps --from and its --set for the paths that look like that layout, or for the last if none does.
func optionsForEach(paths []string, o OpenOptions) ([]OpenOptions, error) {
	options := slices.Repeat([]OpenOptions{o}, len(paths))
	if o.From == "" {
		return options, nil
	}
	layout, err := lookupLayout(o.From)
	if err != nil {
		return nil, err
	}
	matched := false
	for i, path := range paths {
		path, err := locate(path)
		if err != nil {
			return nil, err
		}
		dir := layouts.OpenDir(path)
		if layout.Detect(dir) {
			matched = true
		} else {
			options[i].From, options[i].Set = "", nil
		}
		dir.Close()
	}
	if !matched {
		options[len(paths)-1] = o
	}
	return options, nil
}

// openFlat opens any checkpoint as a state dict with Hugging Face's names.
func openFlat(ctx context.Context, path string, o OpenOptions) (*Checkpoint, error) {
	c, err := open(ctx, path, o, true)
	if err != nil || c.Model.Spec == nil {
		return c, err
	}
	if c.Model, err = c.Model.Flatten(); err != nil {
		c.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

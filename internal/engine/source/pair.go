package source

import (
	"context"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts"
)

// A Pair holds one or two checkpoints whose tensors go by the same names.
type Pair []*Checkpoint

// Close closes both.
func (p Pair) Close() {
	for _, c := range p {
		c.Close()
	}
}

// OpenPair opens a, and b unless it is empty.
func OpenPair(ctx context.Context, a, b string, o Options) (_ Pair, err error) {
	paths := []string{a}
	if b != "" {
		paths = append(paths, b)
	}
	options, err := optionsForEach(paths, o)
	if err != nil {
		return nil, err
	}
	p := make(Pair, len(paths))
	defer func() {
		if err != nil {
			slices.DeleteFunc(p, func(c *Checkpoint) bool { return c == nil }).Close()
		}
	}()
	err = workers.Each(ctx, len(paths), len(paths), func(i int) (err error) {
		p[i], err = Open(ctx, paths[i], options[i])
		return err
	})
	if err != nil {
		return nil, err
	}
	// FSDP saves no config, so the other side lends its own. Only the file: its tensors could hide lost ones.
	for i, c := range p {
		if other := p[len(p)-1-i]; c.Format.Traits().AnyFamily && c.BaseConfig == nil && other.configFile() != "" {
			options[i].Config = other.configFile()
			described, err := Open(ctx, paths[i], options[i])
			if err != nil {
				return nil, err
			}
			c.Close()
			p[i] = described
		}
	}
	// A state dict that came from a rule file is compared under the other side's stored names.
	if slices.ContainsFunc(p, func(c *Checkpoint) bool { return c.Format.Traits().Plain }) &&
		slices.ContainsFunc(p, func(c *Checkpoint) bool { return c.Model.Spec == nil }) {
		for i, path := range paths {
			plain, err := openFlat(ctx, path, options[i])
			if err != nil {
				return nil, err
			}
			p[i].Close()
			p[i] = plain
		}
	}
	return p, nil
}

// optionsForEach keeps --from and its --set for the paths that look like that layout, or for the last if none does.
func optionsForEach(paths []string, o Options) ([]Options, error) {
	options := slices.Repeat([]Options{o}, len(paths))
	if o.From == "" {
		return options, nil
	}
	layout, err := LookupLayout(o.From)
	if err != nil {
		return nil, err
	}
	matched := false
	for i, path := range paths {
		path, err := Locate(path)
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
func openFlat(ctx context.Context, path string, o Options) (*Checkpoint, error) {
	c, err := OpenAsStored(ctx, path, o, true)
	if err != nil || c.Model.Spec == nil {
		return c, err
	}
	if c.Model, err = c.Model.Flatten(); err != nil {
		c.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

package moeckpt

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify"
)

// OpenOptions supply what a checkpoint cannot say.
type OpenOptions struct {
	// From names the layout. It is detected if empty.
	From string
	// Config is the path of a Hugging Face config, a Hugging Face model, or an earlier output.
	// A model or an output also gives back its tokenizer and the tensors that it carries.
	Config string
	// Set holds the parameters of a rule file.
	Set map[string]string
}

// Checkpoint is an open checkpoint. Only its headers have been read.
type Checkpoint struct {
	*layouts.Checkpoint
	// Path is where it was found.
	Path string

	dir    layouts.Dir
	layout layouts.Layout
	// baseConfig is the config as last written by or for Hugging Face, whatever has changed since.
	baseConfig *model.Config
	// configPath is the file of the config that was handed to the layout, if any.
	configPath string
	// noSpec says why a state dict with a known family's config could not be read as that family.
	noSpec error
	// stateDict is the checkpoint as it was before it was given a Spec, if it has modules to run.
	stateDict *verify.Subject
}

// Open detects a checkpoint's layout, family and grid. Close the result when done with its values.
func Open(ctx context.Context, path string, o OpenOptions) (*Checkpoint, error) {
	c, err := open(ctx, path, o, false)
	if err == nil {
		c.recognise()
	}
	return c, err
}

// Close releases the checkpoint's files.
func (c *Checkpoint) Close() error { return c.dir.Close() }

// open leaves a state dict as it is. If plain is set, it reads whatever it can as one.
func open(ctx context.Context, path string, o OpenOptions, plain bool) (*Checkpoint, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	path, err := locate(path)
	if err != nil {
		return nil, err
	}
	c := &Checkpoint{Path: filepath.Clean(path), dir: layouts.OpenDir(path)}
	if err := c.load(ctx, o, plain); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Checkpoint) load(ctx context.Context, o OpenOptions, plain bool) error {
	own, err := ownCompanions(c.dir)
	if err != nil {
		return err
	}
	if c.layout, err = chooseLayout(c.dir, o.From, own.manifest); err != nil {
		return err
	}
	given, err := givenCompanions(ctx, c.dir, o.Config, !c.layout.Traits().Published)
	if err != nil {
		return fmt.Errorf("--config: %w", err)
	}
	hints := layouts.Hints{Config: cmp.Or(given.config, own.config), Set: o.Set, Plain: plain}
	c.configPath = cmp.Or(given.configPath, own.configPath)
	if own.manifest != nil && (own.manifest.Layout == c.layout.Name() || own.manifest.Rules != "" && c.layout.Traits().Plain) {
		hints.Note = own.manifest.Note
	}
	if hints.Config != nil {
		// Only a layout that must rebuild the architecture depends on a config that it can understand.
		traits := c.layout.Traits()
		if hints.Spec, err = hints.Config.Spec(); err != nil && !traits.Plain && !traits.Published {
			return fmt.Errorf("%s: %w", c.configPath, err)
		}
	}
	if c.Checkpoint, err = c.layout.Open(ctx, c.dir, hints); err != nil {
		return err
	}
	if c.Layout != c.layout.Name() {
		if c.layout, err = layouts.Lookup(c.Layout); err != nil {
			return err
		}
	}
	if spec := c.Model.Spec; spec != nil && own.manifest != nil && own.manifest.PaddedVocab == spec.Vocab && c.layout.Traits().Published {
		spec.VocabPadded = true
	}
	c.baseConfig = cmp.Or(c.Model.Config, hints.Config)
	if err := c.adopt(own, given); err != nil {
		return err
	}
	c.Model.Config, _ = configOf(c.Model, c.baseConfig) // A model that no family describes can still be resharded.
	if c.baseConfig == nil && c.Model.Config != nil {
		for _, key := range slices.Sorted(maps.Keys(c.ConfigKeys)) {
			c.Model.Config = c.Model.Config.With(key, c.ConfigKeys[key])
		}
	}
	c.warnOfConfig()
	return nil
}

// configOf returns the config that says what the model's Spec says, keeping all that it can of base.
func configOf(m *model.Model, base *model.Config) (*model.Config, error) {
	if m.Config != nil || m.Spec == nil {
		return cmp.Or(m.Config, base), nil
	}
	return model.ConfigFor(m.Spec, base)
}

// recognise gives a Spec to the state dict of a rule file, if its config is of a known family.
func (c *Checkpoint) recognise() {
	if !c.layout.Traits().Plain || c.baseConfig == nil {
		return
	}
	tensors := make(map[string]*shard.Stored, len(c.Model.Values))
	for name, value := range c.Model.Values {
		stored, ok := value.(*shard.Stored)
		if !ok {
			return
		}
		tensors[name] = stored
	}
	found, err := hf.Recognise(c.baseConfig, tensors)
	if c.noSpec = err; err == nil && found.Model.Spec != nil {
		if len(c.Modules) > 0 {
			c.stateDict = c.subject()
		}
		found.Model.Padding = c.Model.Padding
		c.Model, c.Ranks, c.Modules = found.Model, found.Ranks, nil
		c.Omitted, c.Warnings = append(c.Omitted, found.Omitted...), append(c.Warnings, found.Warnings...)
	}
}

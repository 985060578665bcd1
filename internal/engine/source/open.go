// Package source opens what the user names: it finds the path, detects the layout, and joins to the
// checkpoint the config, tokenizer and carried tensors that lie beside it or come from --config.
package source

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// Options is moeckpt.OpenOptions.
type Options struct {
	From, Config string
	Set          map[string]string
}

// Checkpoint is an open checkpoint. Only its headers have been read.
type Checkpoint struct {
	*layouts.Checkpoint
	// Path is where it was found, and Format the layout that read it.
	Path   string
	Format layouts.Layout
	// BaseConfig is the config as last written by or for Hugging Face, whatever has changed since.
	BaseConfig *model.Config
	// ConfigPath is the file of the config that was handed to the layout, if any.
	ConfigPath string
	// PublishedInF32 names the parameters that the model of --config keeps in F32 among narrower weights.
	PublishedInF32 []string
	// Mismatch says why a state dict with a known family's config could not be read as that family.
	Mismatch error

	// Training is nil until ReadTraining has read it from trainingFiles.
	Training      *model.Training
	trainingFiles []tensor.File

	dir layouts.Dir
	// givenConfig is where --config led, if it was given.
	givenConfig string
	// otherPaths are those of the adapters and the release that are read with it, from otherFiles.
	otherPaths []string
	otherFiles []tensor.File
	// absentModel is the model that the checkpoint names as its origin, if that was not found.
	absentModel string
	// stateDict is the checkpoint as it was before it was given a Spec, if it has modules to run.
	stateDict *verify.Subject
}

// Open opens a checkpoint as a model of its family, if that is known.
func Open(ctx context.Context, path string, o Options) (*Checkpoint, error) {
	c, err := OpenAsStored(ctx, path, o, false)
	if err == nil {
		c.recognise()
	}
	return c, err
}

// OpenFor opens a checkpoint in the form that a target layout takes.
func OpenFor(ctx context.Context, path string, o Options, target layouts.Layout) (*Checkpoint, error) {
	if target.Traits().Plain {
		return OpenAsStored(ctx, path, o, true)
	}
	return Open(ctx, path, o)
}

// Close releases the checkpoint's files.
func (c *Checkpoint) Close() error { return c.dir.Close() }

// OpenAsStored leaves a rule file's state dict as it is. If plain is set, it reads whatever it can as one.
func OpenAsStored(ctx context.Context, path string, o Options, plain bool) (*Checkpoint, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	path, err := Locate(path)
	if err != nil {
		return nil, err
	}
	dir := enterVerl(layouts.OpenDir(path))
	c := &Checkpoint{Path: dir.Path("."), dir: dir}
	if err := c.load(ctx, o, plain); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Checkpoint) load(ctx context.Context, o Options, plain bool) error {
	own, err := ownSideFiles(c.dir)
	if err != nil {
		return err
	}
	if c.Format, err = chooseLayout(c.dir, o.From, own.manifest); err != nil {
		return err
	}
	if o.Config == "" && own.config == nil {
		return c.readWithFoundConfig(ctx, o, own, plain)
	}
	return c.read(ctx, o, own, plain)
}

func (c *Checkpoint) read(ctx context.Context, o Options, own sideFiles, plain bool) error {
	given, err := givenSideFiles(ctx, c.dir, o.Config, !c.Format.Traits().Published)
	if err != nil {
		return fmt.Errorf("--config: %w", err)
	}
	hints := layouts.Hints{Config: cmp.Or(given.config, own.config), Set: o.Set, Plain: plain}
	c.givenConfig = given.path
	c.ConfigPath = cmp.Or(given.configPath, own.configPath)
	if own.manifest != nil && (own.manifest.Layout == c.Format.Name() || own.manifest.Rules != "" && c.Format.Traits().Plain) {
		hints.Note = own.manifest.Note
	}
	if hints.Config != nil {
		// Only a layout that must rebuild the architecture depends on a config that it can understand.
		traits := c.Format.Traits()
		if hints.Spec, err = hints.Config.Spec(); err != nil && !traits.Plain && !traits.Published && !traits.AnyFamily {
			return fmt.Errorf("%s: %w", c.ConfigPath, err)
		}
	}
	if c.Checkpoint, err = c.Format.Open(ctx, c.dir, hints); err != nil {
		return err
	}
	if c.Layout != c.Format.Name() {
		if c.Format, err = layouts.Lookup(c.Layout); err != nil {
			return err
		}
	}
	if spec := c.Model.Spec; spec != nil && own.manifest != nil && own.manifest.PaddedVocab == spec.Vocab && c.Format.Traits().Published {
		spec.VocabPadded = true
	}
	c.BaseConfig = cmp.Or(c.Model.Config, hints.Config)
	if err := c.merge(own, given); err != nil {
		return err
	}
	c.Model.Config, _ = ConfigOf(c.Model, c.BaseConfig) // A model that no family describes can still be resharded.
	if c.BaseConfig == nil && c.Model.Config != nil {
		for _, key := range slices.Sorted(maps.Keys(c.ConfigKeys)) {
			c.Model.Config = c.Model.Config.With(key, c.ConfigKeys[key])
		}
	}
	c.warnOfConfig()
	return nil
}

// recognise gives a Spec to the state dict of a rule file, if its config is of a known family.
func (c *Checkpoint) recognise() {
	if !c.Format.Traits().Plain || c.BaseConfig == nil {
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
	found, err := hf.Recognise(c.BaseConfig, tensors)
	if c.Mismatch = err; err == nil && found.Model.Spec != nil {
		if len(c.Modules) > 0 {
			c.stateDict = c.Subject()
		}
		found.Model.Padding = c.Model.Padding
		c.Model, c.Ranks, c.Modules = found.Model, found.Ranks, nil
		c.Omitted, c.Warnings = append(c.Omitted, found.Omitted...), append(c.Warnings, found.Warnings...)
	}
}

// Subject returns the checkpoint as verify takes it.
func (c *Checkpoint) Subject() *verify.Subject {
	return &verify.Subject{Name: c.Path, Model: c.Model, Ranks: c.Ranks, Modules: c.Modules, StateDict: c.stateDict}
}

// ErrNoFamily says why a checkpoint without a Spec cannot go to a training layout.
func (c *Checkpoint) ErrNoFamily() error {
	if c.BaseConfig != nil {
		if _, err := c.BaseConfig.Names(); err == nil {
			return errkind.Errorf(model.ErrUnknownFamily, "%s is no %s language model that moeckpt can describe, so it can go only to hf, hf-fused or a rule file: %s",
				c.Path, c.BaseConfig.Family(), strings.Join(c.Warnings, "; "))
		}
	}
	var names []string
	for _, family := range model.Families() {
		names = append(names, family.Name)
	}
	what, kind, nearest := "has no config (give one with --config)", model.ErrUnknownFamily, ""
	if c.BaseConfig != nil {
		what, kind = fmt.Sprintf("is of the unknown family %q", c.BaseConfig.Family()), &model.UnknownFamilyError{ModelType: c.BaseConfig.Family()}
		if nearest = c.BaseConfig.Nearest(c.Model.Carried); nearest != "" {
			nearest = "the nearest known family is " + nearest + "; "
		}
	}
	return errkind.Errorf(kind, "%s %s, so it can go only to hf, hf-fused or a rule file; %sknown families: %s", c.Path, what, nearest, strings.Join(names, " "))
}

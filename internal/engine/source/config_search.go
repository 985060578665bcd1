package source

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/moeckpt/moeckpt/internal/hfenv"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
)

// This file finds a config for a checkpoint that has none, and was given none.

// findConfig returns the Hugging Face directory that the trainer saved with the weights or names in
// its settings, or "".
func (c *Checkpoint) findConfig() string {
	if c.Format.Traits().Published {
		return ""
	}
	if finder, ok := c.Format.(layouts.ConfigFinder); ok {
		named := finder.FindConfig(c.dir)
		if found := c.resolveNamed(named); found != "" {
			return found
		}
		c.absentModel = named
	}
	home, base := c.dir, filepath.Base(store.Real(c.Path))
	if base == "dist_ckpt" || iteration.MatchString(base) {
		home = c.dir.Sub("..")
	}
	switch {
	case base == "dist_ckpt" && home.Has("huggingface/config.json"):
		return home.Path("huggingface")
	case isSwift(home):
		return home.Path(".")
	}
	return ""
}

// resolveNamed finds a model that a checkpoint names. A remote name is followed only if it lies inside
// the checkpoint, so that a file cannot make moeckpt contact a server that the user did not name.
func (c *Checkpoint) resolveNamed(named string) string {
	if scheme, _, remote := strings.Cut(named, "://"); named == "" || remote && (!strings.HasPrefix(c.Path, scheme) || store.FirstWithin(c.Path, named) == "") {
		return ""
	}
	if !store.Exists(named) {
		name, revision, pinned := strings.Cut(named, "@")
		if pinned {
			named = store.Join(hfenv.RepositoryDir(name), "snapshots", hfenv.CachedCommit(name, revision))
		} else {
			named, _ = hf.Resolve(name) // One that is not there is only quoted.
		}
	}
	if named == "" || !c.dir.At(named).Has("config.json") {
		return ""
	}
	return named
}

// WithAbsentModel adds to a request for --config the model that the checkpoint names, if that was not found.
func (c *Checkpoint) WithAbsentModel(err error) error {
	if err == nil || c.absentModel == "" || !strings.Contains(err.Error(), "--config") {
		return err
	}
	return fmt.Errorf("%w; it was made from %.200q, which is not here or in the local Hugging Face cache", err, c.absentModel)
}

// readWithFoundConfig opens a checkpoint for which no config was given or kept. If the one that is
// found does not fit, the checkpoint is read without it, with a warning.
func (c *Checkpoint) readWithFoundConfig(ctx context.Context, o Options, own sideFiles, plain bool) error {
	untouched := *c
	if o.Config = c.findConfig(); o.Config == "" {
		return c.read(ctx, o, own, plain)
	}
	err := c.read(ctx, o, own, plain)
	if err == nil {
		return nil
	}
	found := o.Config
	*c, o.Config = untouched, ""
	if c.Format.Traits().AnyFamily || c.read(ctx, o, own, plain) != nil {
		return fmt.Errorf("%w (read with the config in %s; --config names another)", err, found)
	}
	c.Warnf("the config in %s is not used: %v", found, err)
	return nil
}

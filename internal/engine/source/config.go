package source

import (
	"cmp"
	"strings"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
)

// ReadConfig reads a config.json, or that of a directory.
func ReadConfig(path string) (*model.Config, error) {
	dir := layouts.OpenDir(path)
	defer dir.Close()
	if store.IsDir(path) {
		return hf.ReadConfig(dir, "config.json")
	}
	return hf.ReadConfig(dir, ".")
}

// AnnouncedMTP reports whether the config that came with the weights counts MTP layers.
func (c *Checkpoint) AnnouncedMTP() bool {
	config, err := hf.ReadConfig(c.dir, "config.json")
	if err != nil {
		config = c.BaseConfig
	}
	if config == nil || c.Model.Spec == nil {
		return false
	}
	spec, err := config.Spec()
	return err == nil && len(spec.MTP) > 0
}

// OwnConfigWins reports whether --config was given for a model that has a config of its own.
func (c *Checkpoint) OwnConfigWins() bool {
	return c.givenConfig != "" && c.hasOwnConfig()
}

func (c *Checkpoint) hasOwnConfig() bool {
	return c.Format.Traits().Published && c.dir.Has("config.json")
}

// ConfigOf returns the config that says what the model's Spec says, keeping all that it can of base.
func ConfigOf(m *model.Model, base *model.Config) (*model.Config, error) {
	if m.Config != nil || m.Spec == nil {
		return cmp.Or(m.Config, base), nil
	}
	return model.ConfigFor(m.Spec, base)
}

// configFile returns the path of the config with which the checkpoint was read, or "".
func (c *Checkpoint) configFile() string {
	if c.hasOwnConfig() {
		return c.dir.Path("config.json")
	}
	return c.ConfigPath
}

// warnOfConfig names the settings that nothing here understands, and those of the given or kept config
// that the checkpoint overrules.
func (c *Checkpoint) warnOfConfig() {
	if c.BaseConfig == nil {
		return
	}
	c.Warnings = append(c.Warnings, c.BaseConfig.Warnings()...)
	if c.Model.Config == nil || c.Model.Config == c.BaseConfig {
		return
	}
	if changes := c.Model.Config.Differences(c.BaseConfig); len(changes) > 0 {
		c.Warnf("the checkpoint overrules %s: %s", c.ConfigPath, strings.Join(changes, "; "))
	}
}

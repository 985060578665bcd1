package source

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// merge joins side files to the checkpoint. Of files, those that were given win over its own;
// of tensors, its own do.
func (c *Checkpoint) merge(own, given sideFiles) error {
	if err := c.checkConfig(given); err != nil {
		return fmt.Errorf("--config: %w", err)
	}
	if len(given.carried) > 0 {
		if _, err := ConfigOf(c.Model, given.config); err != nil {
			c.Warnf("no tensors are taken from --config, because %v", err)
			given.carried = nil
		}
	}
	if err := c.checkConfig(own); err != nil && given.config != nil {
		c.Warnf("%v, so nothing that was kept with it is used", err)
		own = sideFiles{}
	} else if err != nil {
		c.Warnf("%v; give this model's own with --config", err)
	}
	fromGiven := c.addAssets(given.assets)
	if fromOwn := c.addAssets(own.assets); len(fromGiven) > 0 && len(fromOwn) > 0 {
		c.Warnf("the files of --config are joined by those that only %s has: %s", c.Path, strings.Join(fromOwn, ", "))
	}
	own.carried = c.joinMTP(own)
	if added := c.carry(own.carried); added < len(own.carried) {
		return fmt.Errorf("%s: a tensor is stored both there and in the checkpoint", c.dir.Path(own.manifest.Carried))
	}
	if added := c.carry(given.carried); added > 0 {
		c.Warnf("%d tensors that %s does not hold are taken from --config", added, c.Path)
	}
	if len(c.Model.Carried) == 0 { // They are about a tower that could not be given back.
		c.Warnings = append(c.Warnings, given.warnings...)
	}
	if traits := c.Format.Traits(); !traits.Published && !traits.AnyFamily {
		c.mergeCopies(own, given)
		c.PublishedInF32 = given.inF32
	}
	return nil
}

// mergeCopies gives the MTP layers of a training checkpoint the form that they had in Hugging Face.
func (c *Checkpoint) mergeCopies(own, given sideFiles) {
	c.Model.Copies.Absent = slices.Concat(own.absentCopies, given.absentCopies)
	c.Model.StackedMTP = own.stackedMTP || given.stackedMTP
	if names := c.Model.OwnCopies(); len(names) > 0 {
		c.Warnf("the MTP layer's own %s come from a side file, and %s neither uses nor trains them; --drop them to export the main model's instead",
			strings.Join(names, ", "), c.Layout)
	}
}

// checkConfig fails if the side files' config is plainly of another model than the one that a
// training layout has found. One that merely lags behind, in depth or zero experts, passes.
func (c *Checkpoint) checkConfig(of sideFiles) error {
	spec := c.Model.Spec
	if of.config == nil || spec == nil || c.Format.Traits().Published {
		return nil
	}
	if other, err := of.config.Spec(); err == nil && other.Hidden != spec.Hidden {
		return fmt.Errorf("%s is of another model: its hidden_size is %d, not %d", of.configPath, other.Hidden, spec.Hidden)
	}
	if _, err := model.ConfigFor(spec, of.config); err != nil {
		if found, err := model.ConfigFor(spec, nil); err == nil && found.Family() != of.config.Family() {
			return fmt.Errorf("%s is of another model: its family is %s, not %s", of.configPath, of.config.Family(), found.Family())
		}
	}
	return nil
}

// Warnf adds a warning.
func (c *Checkpoint) Warnf(format string, values ...any) {
	c.Warnings = append(c.Warnings, fmt.Sprintf(format, values...))
}

// addAssets adds the files that the checkpoint does not have yet, and names them.
func (c *Checkpoint) addAssets(assets []layouts.Asset) (added []string) {
	for _, asset := range assets {
		if !slices.ContainsFunc(c.Assets, func(a layouts.Asset) bool { return a.Path == asset.Path }) {
			c.Assets, added = append(c.Assets, asset), append(added, asset.Path)
		}
	}
	return added
}

// carry adds the tensors that the model does not have yet, and counts them.
func (c *Checkpoint) carry(tensors shard.Values) (added int) {
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		if c.Model.Values[name] == nil {
			c.Model.Values[name], c.Model.Carried = tensors[name], append(c.Model.Carried, name)
			c.Tensors = append(c.Tensors, shard.Views(tensors[name])...)
			added++
		}
	}
	return added
}

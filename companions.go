package moeckpt

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Where an output keeps what its layout has no place for. moeckpt.json records these paths.
const (
	sideConfig  = "moeckpt/config.json"
	sideCarried = "moeckpt/carried.safetensors"
	sideAssets  = "moeckpt/assets"
)

// companions are what travels with a model but not in a training framework's own files.
type companions struct {
	manifest   *manifest.Manifest
	config     *model.Config
	configPath string
	assets     []layouts.Asset
	carried    shard.Values
	warnings   []string
}

// iteration matches the directories into which Megatron and nanotron save.
var iteration = regexp.MustCompile(`^(release|iter_\d+|\d+)$`)

// rootOf returns the directory in which moeckpt.json is to be found. That is the one above an
// iteration, which may itself be a link or be reached through one.
func rootOf(dir layouts.Dir) layouts.Dir {
	if dir.Has(manifest.Name) {
		return dir
	}
	for _, path := range []string{dir.Path("."), realPath(dir.Path("."))} {
		if root := dir.At(filepath.Dir(path)); iteration.MatchString(filepath.Base(path)) && root.Has(manifest.Name) {
			return root
		}
	}
	return dir
}

// ownCompanions reads what moeckpt left beside the checkpoint, if it wrote it.
func ownCompanions(dir layouts.Dir) (companions, error) {
	dir = rootOf(dir)
	m, err := manifest.Read(dir.Path("."))
	if err != nil || m == nil {
		return companions{}, err
	}
	c := companions{manifest: m, carried: shard.Values{}}
	if err := c.readSideFiles(dir); errors.Is(err, fs.ErrNotExist) {
		return c, fmt.Errorf("%w; %s lists it, so copy it too, or remove that file to go on without", err, dir.Path(manifest.Name))
	} else if err != nil {
		return c, err
	}
	return c, nil
}

func (c *companions) readSideFiles(dir layouts.Dir) error {
	m := c.manifest
	if m.Config != "" {
		if err := c.readConfig(dir, m.Config); err != nil {
			return err
		}
	}
	for _, listed := range m.Files {
		if name, err := filepath.Rel(m.Assets, listed.Path); m.Assets != "" && err == nil && filepath.IsLocal(name) {
			file, err := dir.Open(listed.Path)
			if err != nil {
				return err
			}
			c.assets = append(c.assets, layouts.Asset{Path: filepath.ToSlash(name), File: file})
		}
	}
	if m.Carried == "" {
		return nil
	}
	file, err := dir.Open(m.Carried)
	if err != nil {
		return err
	}
	header, err := safetensors.Read(file)
	if err != nil {
		return err
	}
	for _, view := range header.Tensors {
		c.carried[view.Name] = shard.StoredView(view)
	}
	return nil
}

// givenCompanions reads what --config names. Its files belong to the source's Dir, and close with it.
func givenCompanions(ctx context.Context, source layouts.Dir, configPath string, wantTensors bool) (c companions, err error) {
	if configPath == "" {
		return c, nil
	}
	configPath = hf.Resolve(configPath)
	dir := source.At(configPath)
	info, err := os.Stat(configPath)
	if err != nil {
		return c, err
	}
	if !info.IsDir() {
		err = c.readConfig(dir, ".")
		return c, err
	}
	if c, err = ownCompanions(dir); err != nil || c.config != nil {
		return c, err
	}
	if !dir.Has("config.json") {
		return c, fmt.Errorf("%s has no config.json; want a Hugging Face config or model, or an output of moeckpt that was made from one", configPath)
	}
	if err := c.readConfig(dir, "config.json"); err != nil {
		return c, err
	}
	if c.assets, err = hf.Assets(dir); err != nil || !wantTensors {
		return c, err
	}
	// The config and tokenizer are often there without the weights.
	reference, err := hf.Published.Open(ctx, dir, layouts.Hints{})
	_, multimodal := c.config.Get("vision_config")
	switch {
	case err != nil && multimodal:
		c.warnings = append(c.warnings, fmt.Sprintf("--config gives no vision tower back: %v", err))
	case err == nil && reference.Model.Spec != nil: // With no Spec all is carried, and would stand in for lost weights.
		c.carried = shard.Values{}
		for _, name := range reference.Model.Carried {
			c.carried[name] = reference.Model.Values[name]
		}
	}
	return c, ctx.Err()
}

func (c *companions) readConfig(dir layouts.Dir, name string) (err error) {
	c.configPath = dir.Path(name)
	c.config, err = readConfig(dir, name)
	return err
}

func readConfig(dir layouts.Dir, name string) (*model.Config, error) {
	data, err := dir.ReadFile(name)
	if err != nil {
		return nil, err
	}
	config, err := model.ParseConfig(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir.Path(name), err)
	}
	return config, nil
}

// adopt joins companions to the checkpoint. Of files, those that were given win over its own;
// of tensors, its own do.
func (c *Checkpoint) adopt(own, given companions) error {
	if err := c.checkConfig(given); err != nil {
		return fmt.Errorf("--config: %w", err)
	}
	if _, err := configOf(c.Model, given.config); err != nil && len(given.carried) > 0 {
		c.warnf("no tensors are taken from --config, because %v", err)
		given.carried = nil
	}
	if err := c.checkConfig(own); err != nil && given.config != nil {
		c.warnf("%v, so nothing that was kept with it is used", err)
		own = companions{}
	} else if err != nil {
		c.warnf("%v; give this model's own with --config", err)
	}
	fromGiven := c.addAssets(given.assets)
	if fromOwn := c.addAssets(own.assets); len(fromGiven) > 0 && len(fromOwn) > 0 {
		c.warnf("the files of --config are joined by those that only %s has: %s", c.Path, strings.Join(fromOwn, ", "))
	}
	if added := c.carry(own.carried); added < len(own.carried) {
		return fmt.Errorf("%s: a tensor is stored both there and in the checkpoint", c.dir.Path(own.manifest.Carried))
	}
	if added := c.carry(given.carried); added > 0 {
		c.warnf("%d tensors that %s does not hold are taken from --config", added, c.Path)
	}
	c.Warnings = append(c.Warnings, given.warnings...)
	return nil
}

// checkConfig fails if the companions' config is plainly of another model than the one that a
// training layout has found. One that merely lags behind, in depth or zero experts, passes.
func (c *Checkpoint) checkConfig(of companions) error {
	spec := c.Model.Spec
	if of.config == nil || spec == nil || c.layout.Traits().Published {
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

func (c *Checkpoint) warnf(format string, values ...any) {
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

// sideFiles returns the files that hold what a layout's output does not, and records them in the manifest.
func sideFiles(m *manifest.Manifest, values shard.Values, aside []string, config *model.Config, assets []layouts.Asset, published bool) ([]shard.File, error) {
	var files []shard.File
	if !published && config != nil {
		m.Config, files = sideConfig, append(files, shard.TextFile(sideConfig, config.Bytes()))
	}
	if !published && len(assets) > 0 {
		m.Assets = sideAssets
	}
	for _, asset := range assets {
		files = append(files, shard.CopiedFile(path.Join(m.Assets, asset.Path), asset.File))
	}
	if len(aside) == 0 {
		return files, nil
	}
	placements := make([]shard.Placement, len(aside))
	for i, name := range aside {
		if values[name] == nil {
			return nil, fmt.Errorf("the layout sets aside %s, which the model does not have", name)
		}
		placements[i] = shard.Placement{Name: name, Expr: shard.Param(name, values[name].Shape())}
	}
	m.Carried = sideCarried
	carried, err := values.File(sideCarried, placements, func(tensors []tensor.Info) (formats.Image, error) {
		return safetensors.Image(tensors, map[string]string{"format": "pt"})
	})
	return append(files, carried), err
}

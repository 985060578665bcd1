package source

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"

	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// sideFiles hold what travels with a model but not in a training framework's own files.
type sideFiles struct {
	manifest   *manifest.Manifest
	config     *model.Config
	configPath string
	assets     []layouts.Asset
	carried    shard.Values
	warnings   []string
	// path is where --config led.
	path string
	// absentCopies names the copies that the MTP layers of the Hugging Face model did not store.
	absentCopies []string
	stackedMTP   bool
	inF32        []string
}

// iteration matches the directories into which Megatron and nanotron save.
var iteration = regexp.MustCompile(`^(release|iter_\d+|\d+)$`)

// rootOf returns the directory in which moeckpt.json is to be found. That is the one above an
// iteration, which may itself be a link or be reached through one.
func rootOf(dir layouts.Dir) layouts.Dir {
	if dir.Has(manifest.Name) {
		return dir
	}
	for _, path := range []string{dir.Path("."), store.Real(dir.Path("."))} {
		if root := dir.At(store.Dir(path)); iteration.MatchString(filepath.Base(path)) && root.Has(manifest.Name) {
			return root
		}
	}
	return dir
}

// ownSideFiles reads what moeckpt left beside the checkpoint, if it wrote it.
func ownSideFiles(dir layouts.Dir) (sideFiles, error) {
	dir = rootOf(dir)
	m, err := manifest.Read(dir.Path("."))
	if err != nil || m == nil {
		return sideFiles{}, err
	}
	c := sideFiles{manifest: m, carried: shard.Values{}, absentCopies: m.AbsentCopies, stackedMTP: m.StackedMTP}
	if err := c.readSideFiles(dir); errors.Is(err, fs.ErrNotExist) {
		return c, fmt.Errorf("%w; %s lists it, so copy it too, or rename that file to go on without", err, dir.Path(manifest.Name))
	} else if err != nil {
		return c, err
	}
	return c, nil
}

func (c *sideFiles) readSideFiles(dir layouts.Dir) error {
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

// givenSideFiles reads what --config names. Its files belong to the source's Dir, and close with it.
func givenSideFiles(ctx context.Context, source layouts.Dir, configPath string, wantTensors bool) (c sideFiles, err error) {
	if configPath == "" {
		return c, nil
	}
	if configPath, err = Locate(configPath); err != nil {
		return c, err
	}
	defer func() { c.path = configPath }()
	dir := source.At(configPath)
	if !store.IsDir(configPath) {
		err = c.readConfig(dir, ".")
		return c, err
	}
	if c, err = ownSideFiles(dir); err != nil || c.config != nil {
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
		m := reference.Model
		c.carried, c.absentCopies, c.stackedMTP = shard.Values{}, m.Copies.Absent, m.StackedMTP
		c.inF32 = keptInF32(m)
		names, _ := c.config.Names() // It gave a Spec.
		for _, name := range m.Carried {
			if names.LayerOf(name) < len(m.Spec.Layers) { // An MTP layer's tensors suit only the weights that they came with.
				c.carried[name] = m.Values[name]
			}
		}
	}
	return c, ctx.Err()
}

// keptInF32 names the F32 parameters of a model whose embedding is narrower.
func keptInF32(m *model.Model) (names []string) {
	for p := range m.Spec.Params() {
		if v := m.Values[p.String()]; v != nil && v.DType() == tensor.F32 {
			if p.Role == model.Embedding {
				return nil
			}
			names = append(names, p.String())
		}
	}
	return names
}

func (c *sideFiles) readConfig(dir layouts.Dir, name string) (err error) {
	c.configPath = dir.Path(name)
	c.config, err = hf.ReadConfig(dir, name)
	return err
}

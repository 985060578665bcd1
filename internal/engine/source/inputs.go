package source

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts/rules"
	"github.com/moeckpt/moeckpt/shard/run"
	"github.com/moeckpt/moeckpt/tensor"
)

// files lists, once each, the files that the checkpoint is read from.
func (c *Checkpoint) files() []tensor.File {
	seen := map[tensor.File]bool{}
	for _, view := range c.Tensors {
		seen[view.File] = true
	}
	for _, file := range slices.Concat(c.trainingFiles, c.otherFiles) {
		seen[file] = true
	}
	for _, asset := range c.Assets {
		seen[asset.File] = true
	}
	return slices.SortedFunc(maps.Keys(seen), func(a, b tensor.File) int { return cmp.Compare(a.Name(), b.Name()) })
}

// sourceDigest covers the names, sizes and modification times of the source's files, but not the
// path by which they are reached. Stagings record it, so it must stay as it is.
func sourceDigest(c *Checkpoint) string {
	var lines []string
	for _, file := range c.files() {
		line := fmt.Sprint(filepath.Base(file.Name()), " ", file.Size())
		if stored, ok := file.(*store.File); ok {
			line += fmt.Sprint(" ", stored.Version().Modified)
		}
		lines = append(lines, line)
	}
	slices.Sort(lines)
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", lines)))
}

// Watch tells the run all that was read to make the plan, so that it notices a change.
func (c *Checkpoint) Watch(o *run.Options) {
	o.Source = sourceDigest(c)
	if ruleFile, ok := c.Format.(*rules.Layout); ok {
		o.Settings += string(ruleFile.Text())
	}
	recorded := c.recordedFiles(c.Path)
	if c.givenConfig != "" {
		maps.Copy(recorded, c.recordedFiles(c.givenConfig))
	}
	copied := map[tensor.File]bool{}
	for _, file := range c.files() {
		copied[file] = true
	}
	for _, file := range c.dir.Opened() {
		name := filepath.Base(file.Name())
		// A trainer that saves beside the iteration being read rewrites its pointer to the latest one.
		if strings.HasPrefix(name, "latest") && !copied[file] {
			continue
		}
		entry := recorded[file.(*store.File).Version()]
		// --config may name the earlier output that this run overwrites, if nothing is copied from it.
		ofConfig := c.givenConfig != "" && strings.HasPrefix(file.Name(), c.givenConfig)
		ours := entry != nil || name == manifest.Name
		o.Inputs = append(o.Inputs, run.Input{File: file, Recorded: entry, Replaceable: ofConfig && ours && !copied[file]})
	}
}

// recordedFiles returns what moeckpt.json says of the files at a path, if moeckpt wrote them.
func (c *Checkpoint) recordedFiles(path string) map[store.Version]*manifest.File {
	dir, recorded := c.dir.At(path), map[store.Version]*manifest.File{}
	if !store.IsDir(path) {
		dir = dir.Sub("..")
	}
	dir = rootOf(dir)
	if m, _ := manifest.Read(dir.Path(".")); m != nil {
		_, _ = dir.Open(manifest.Name) // It is an input too.
		var mu sync.Mutex
		_ = workers.Each(context.Background(), store.InFlight, len(m.Files), func(i int) error { // None fails.
			if version, err := store.VersionOf(dir.Path(m.Files[i].Path)); err == nil {
				mu.Lock()
				defer mu.Unlock()
				recorded[version] = &m.Files[i]
			}
			return nil
		})
	}
	return recorded
}

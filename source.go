package moeckpt

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/moeckpt/moeckpt/internal/files"
	"github.com/moeckpt/moeckpt/tensor"
)

// files lists, once each, the files that the checkpoint is read from.
func (c *Checkpoint) files() []tensor.File {
	seen := map[tensor.File]bool{}
	for _, view := range c.Tensors {
		seen[view.File] = true
	}
	for _, asset := range c.Assets {
		seen[asset.File] = true
	}
	return slices.SortedFunc(maps.Keys(seen), func(a, b tensor.File) int { return cmp.Compare(a.Name(), b.Name()) })
}

// sourceDigest changes when a source file does, but not with the path by which it is reached.
func sourceDigest(c *Checkpoint) string {
	var lines []string
	for _, file := range c.files() {
		line := fmt.Sprint(filepath.Base(file.Name()), " ", file.Size())
		if local, ok := file.(*files.File); ok {
			line += fmt.Sprint(" ", local.ModTime().UnixNano())
		}
		lines = append(lines, line)
	}
	slices.Sort(lines)
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", lines)))
}

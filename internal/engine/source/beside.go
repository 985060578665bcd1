package source

import (
	"context"

	"github.com/moeckpt/moeckpt/tensor"
)

// OpenBeside opens another checkpoint that a conversion of c reads. It is closed and watched with c.
func (c *Checkpoint) OpenBeside(ctx context.Context, path string) (*Checkpoint, error) {
	path, err := Locate(path)
	if err != nil {
		return nil, err
	}
	other := &Checkpoint{Path: path, dir: c.dir.At(path)}
	if err := other.load(ctx, Options{}, false); err != nil {
		return nil, err
	}
	c.alsoReads(path, other.files())
	return other, nil
}

// alsoReads counts the files at another path as part of the source.
func (c *Checkpoint) alsoReads(path string, files []tensor.File) {
	c.otherPaths, c.otherFiles = append(c.otherPaths, path), append(c.otherFiles, files...)
}

package moeckpt

import (
	"context"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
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

	opened *source.Checkpoint
}

// Open detects a checkpoint's layout, family and grid. Close the result when done with its values.
func Open(ctx context.Context, path string, o OpenOptions) (*Checkpoint, error) {
	c, err := source.Open(ctx, path, source.Options(o))
	if err != nil {
		return nil, err
	}
	return &Checkpoint{c.Checkpoint, c.Path, c}, nil
}

// Close releases the checkpoint's files.
func (c *Checkpoint) Close() error { return c.opened.Close() }

// Package distcp reads the directory of a PyTorch distributed checkpoint, for the layouts that are saved as one.
package distcp

import (
	"fmt"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
)

// ReadIndex reads the file that lists a checkpoint's tensors and objects.
func ReadIndex(dir layouts.Dir) (*dcp.Metadata, error) {
	index, err := dir.Open(dcp.MetadataName)
	if err != nil {
		return nil, fmt.Errorf("%w; it is written last, and a copy made with * leaves it behind", err)
	}
	return dcp.ReadMetadata(index)
}

// Chunks reads the headers of the tensors' chunks, and returns those of each tensor.
func Chunks(tensors []*dcp.Tensor, open dcp.Opener) ([][]shard.Chunk, error) {
	views, err := dcp.Views(tensors, open)
	if err != nil {
		return nil, err
	}
	chunks := make([][]shard.Chunk, len(tensors))
	for i, t := range tensors {
		chunks[i] = make([]shard.Chunk, len(t.Chunks))
		for j, chunk := range t.Chunks {
			chunks[i][j] = shard.Chunk{Box: chunk.Box, View: views[i][j]}
		}
	}
	return chunks, nil
}

package hf

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
)

// torch.distributed.checkpoint can save safetensors in which each rank's file holds its part of every
// tensor, under the whole tensor's name. They look like shards, and must not be read as such.

// holdsLaterParts reports whether a file's metadata places a tensor anywhere but at the origin.
func holdsLaterParts(metadata map[string]string) bool {
	var parts map[string]struct {
		Offsets []int64 `json:"saved_offsets"`
	}
	_ = json.Unmarshal([]byte(metadata["DCP_SHARDING_INFO"]), &parts) // other files have no such entry
	for _, part := range parts {
		if slices.ContainsFunc(part.Offsets, func(offset int64) bool { return offset != 0 }) {
			return true
		}
	}
	return false
}

func errRankFile(dir layouts.Dir, name string) error {
	return fmt.Errorf("%s: is one rank's file of PyTorch's sharded safetensors, and holds only a part of the weights; "+
		"name the directory with all ranks' files, and give --from fsdp", dir.Path(name))
}

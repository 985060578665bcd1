package hf

import (
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
)

// torch.distributed.checkpoint can save safetensors in which each rank's file holds its part of every
// tensor, under the whole tensor's name. They look like shards, and must not be read as such.

var rankFile = regexp.MustCompile(`^shard-\d+-model-\d+-of-\d+\.safetensors$`)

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

// rankFilesBelow finds such files where trainers put them, in model/.
func rankFilesBelow(dir layouts.Dir) []string {
	found, _ := list(dir.Sub("model"))
	files := found.matching(rankFile.MatchString)
	for i, name := range files {
		files[i] = path.Join("model", name)
	}
	return files
}

func errRankFile(dir layouts.Dir, name string) error {
	return fmt.Errorf("%s: is one rank's file of PyTorch's sharded safetensors (torch.distributed.checkpoint, as FSDP saves them), which cannot be read; "+
		"each file holds a part of the weights, so merge them all with torch's consolidate_safetensors_files", dir.Path(name))
}

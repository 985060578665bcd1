package hf

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"

	"github.com/moeckpt/moeckpt/internal/sniff"
	"github.com/moeckpt/moeckpt/layouts"
)

// Limits on an index. That of a trillion parameters in FP8 has 140,000 entries in 15 MB.
const (
	maxIndexSize    = 64 << 20
	maxIndexEntries = 1 << 19
)

// index is the file that says which shard holds each tensor.
type index struct {
	Metadata  json.RawMessage   `json:"metadata"`
	WeightMap map[string]string `json:"weight_map"`
}

// readBesideIndex reads a model's single file although an index lies beside it, as transformers does.
// The exception is a sound index that lists that file too: it only adds shards, as for an MTP layer.
func readBesideIndex(ctx context.Context, dir layouts.Dir, single, name string) (*weights, error) {
	if weightMap, err := readIndex(dir, name); err == nil && slices.Contains(slices.Collect(maps.Values(weightMap)), single) {
		if w, err := readListed(ctx, dir, name, weightMap); err == nil {
			return w, nil
		}
	}
	w, err := readShards(ctx, dir, []string{single})
	if err != nil {
		return nil, fmt.Errorf("%w; transformers loads this file, not the shards of the index beside it; to read those, name %s", err, dir.Path(name))
	}
	w.warnings = append(w.warnings, fmt.Sprintf(
		"%s is read and the index beside it is not, as in transformers; to read the index's shards instead, name %s", dir.Path(single), dir.Path(name)))
	return w, nil
}

func readIndex(dir layouts.Dir, name string) (map[string]string, error) {
	data, err := dir.ReadFile(name)
	if err != nil {
		return nil, err
	}
	weightMap, err := parseIndex(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir.Path(name), err)
	}
	return weightMap, nil
}

func readIndexed(ctx context.Context, dir layouts.Dir, name string) (*weights, error) {
	weightMap, err := readIndex(dir, name)
	if err != nil {
		return nil, err
	}
	return readListed(ctx, dir, name, weightMap)
}

// readListed reads every shard that an index names. Like transformers, it takes what they hold.
func readListed(ctx context.Context, dir layouts.Dir, name string, weightMap map[string]string) (*weights, error) {
	shards, paths := slices.Compact(slices.Sorted(maps.Values(weightMap))), map[string]string{}
	for _, file := range shards {
		paths[file] = dir.Path(file)
		if _, err := dir.Stat(file); errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("%s: names the shard %q, which is missing; download it", dir.Path(name), file)
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", dir.Path(name), err)
		}
	}
	w, err := readShards(ctx, dir, shards)
	if err != nil {
		return nil, err
	}
	for _, tensorName := range slices.Sorted(maps.Keys(weightMap)) {
		file, stored := weightMap[tensorName], w.tensors[tensorName]
		if stored == nil && w.unmet == nil {
			w.unmet = fmt.Errorf("%s: says that %s is in %s, but no shard has it", dir.Path(name), tensorName, file)
		} else if stored != nil && stored.Chunks()[0].View.File.Name() != paths[file] && w.warnings == nil {
			w.warnings = []string{fmt.Sprintf("%s is out of date: %s is not in %s, and is read from the shard that has it", dir.Path(name), tensorName, file)}
		}
	}
	w.files = append(w.files, name)
	return w, nil
}

func parseIndex(data []byte) (map[string]string, error) {
	if len(data) > maxIndexSize {
		return nil, fmt.Errorf("%d bytes; the limit for an index is %d", len(data), maxIndexSize)
	}
	// Counting the quotes, four to an entry, takes no memory.
	if bytes.Count(data, []byte(`"`))/4 > maxIndexEntries {
		return nil, fmt.Errorf("has more entries than the limit of %d", maxIndexEntries)
	}
	data = bytes.TrimPrefix(data, []byte("\uFEFF"))
	if err := sniff.FailedDownload(data, "an index"); err != nil {
		return nil, err
	}
	var parsed index
	switch err := json.Unmarshal(data, &parsed); {
	case err != nil:
		return nil, fmt.Errorf("not a valid index: %w", err)
	case len(parsed.WeightMap) == 0:
		return nil, errors.New("has no weight_map, or an empty one")
	}
	for name, file := range parsed.WeightMap {
		parsed.WeightMap[name] = path.Clean(file)
	}
	return parsed.WeightMap, nil
}

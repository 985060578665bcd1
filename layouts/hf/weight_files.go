package hf

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// weights is what the headers of a model's weight files say.
type weights struct {
	files    []string // the shards and their index
	tensors  map[string]*shard.Stored
	metadata map[string]string
	omitted  []layouts.Omission
	warnings []string
	// unmet tells of tensors that the index lists and no shard holds.
	unmet error
}

// readWeights reads the file that dir is, or else the files that transformers would load under config.
func readWeights(ctx context.Context, dir layouts.Dir, config *model.Config) (*weights, error) {
	if isFile(dir) {
		return readFiles(ctx, dir.Sub(".."), path.Base(dir.Path(".")))
	}
	var named string
	if config != nil {
		value, _ := config.Get(weightsKey)
		named, _ = value.(string)
	}
	if named != "" && dir.Has(named) {
		return readFiles(ctx, dir, named)
	}
	files, err := chooseWeights(dir)
	if err != nil {
		return nil, err
	}
	if indexName := files[0] + indexSuffix; len(files) == 1 && dir.Has(indexName) {
		return readBesideIndex(ctx, dir, files[0], indexName)
	}
	return readFiles(ctx, dir, files...)
}

// readFiles reads an index, or else shards.
func readFiles(ctx context.Context, dir layouts.Dir, files ...string) (*weights, error) {
	if strings.HasSuffix(files[0], indexSuffix) {
		return readIndexed(ctx, dir, files[0])
	}
	return readShards(ctx, dir, files)
}

// readShards reads headers in parallel: a large model has hundreds, often on a network file system.
func readShards(ctx context.Context, dir layouts.Dir, files []string) (*weights, error) {
	shards, err := workers.Collect(ctx, store.InFlight, len(files), func(i int) (shardHeader, error) { return readShard(dir, files[i]) })
	if err != nil {
		return nil, err
	}
	w := &weights{files: files, tensors: map[string]*shard.Stored{}, metadata: map[string]string{}}
	for i, s := range shards {
		if holdsLaterParts(s.Metadata) {
			return nil, errRankFile(dir, files[i])
		}
	}
	for _, s := range shards {
		maps.Copy(w.metadata, s.Metadata)
		w.omitted = append(w.omitted, s.omitted...)
		for _, view := range s.Tensors {
			if other := w.tensors[view.Name]; other != nil {
				return nil, fmt.Errorf("%v: is also in %s, so the two files are not shards of one model; name the file to read, or list the model's shards in a %s",
					view, other.Chunks()[0].View.File.Name(), indexFile)
			}
			w.tensors[view.Name] = shard.StoredView(view)
		}
	}
	if len(w.tensors) == 0 {
		return nil, fmt.Errorf("%s: holds no tensors", dir.Path(files[0]))
	}
	return w, nil
}

type shardHeader struct {
	safetensors.Header
	omitted []layouts.Omission
}

func readShard(dir layouts.Dir, name string) (shardHeader, error) {
	file, err := dir.Open(name)
	if err != nil {
		return shardHeader{}, err
	}
	if slices.Contains([]string{".bin", ".pt", ".pth", ".ckpt"}, strings.ToLower(path.Ext(name))) {
		return readStateDict(file)
	}
	header, err := safetensors.Read(file)
	if err != nil {
		return shardHeader{}, err
	}
	return shardHeader{Header: *header}, nil
}

func readStateDict(file tensor.File) (shardHeader, error) {
	var s shardHeader
	root, err := torchzip.Read(file)
	if err != nil {
		return s, err
	}
	dict, ok := pickle.AsDict(root)
	if !ok {
		return s, fmt.Errorf("%s: holds no state dict; want a dict of tensors by name", file.Name())
	}
	for _, entry := range dict.Entries {
		name, named := entry.Key.(string)
		view, isTensor := entry.Value.(tensor.View)
		switch _, nested := pickle.AsDict(entry.Value); {
		case !named || nested:
			return s, fmt.Errorf("%s: %q is not a named tensor; want a bare state dict, as torch.save(model.state_dict()) writes", file.Name(), name)
		case isTensor:
			view.Name = name
			s.Tensors = append(s.Tensors, view)
		default:
			s.omitted = append(s.omitted, layouts.Omission{Rule: "not a tensor", Name: name})
		}
	}
	return s, nil
}

// holdModel reports whether the tensors could be those of a transformers model.
func (w *weights) holdModel() bool {
	for name := range w.tensors {
		if strings.Contains(name, "model.") || strings.HasPrefix(name, "transformer.") {
			return true
		}
	}
	return false
}

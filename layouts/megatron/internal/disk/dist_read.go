package disk

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/distcp"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// commonObject holds, from release 0.19 on, what common.pt held.
const commonObject = "common_state/shard_0_1"

// ReadDist reads the index of a torch_dist checkpoint, and the headers of its weights.
func ReadDist(dir layouts.Dir) (*Saved, error) {
	if err := checkBackend(dir); err != nil {
		return nil, err
	}
	metadata, err := distcp.ReadIndex(dir)
	if err != nil {
		return nil, err
	}
	all := &Rank{File: dir.Path(dcp.MetadataName), Chunks: States{{}}}
	saved := &Saved{Stages: [][]*Rank{{all}}, TP: 1}
	if err := saved.readCommon(dir, metadata.Objects); err != nil {
		return nil, err
	}
	saved.omitObjects(metadata.Objects)
	weights, err := saved.omitTensors(all.File, metadata.Tensors)
	if err != nil {
		return nil, err
	}
	used := filesOf(metadata)
	saved.Omitted.addFiles(dir, ".", func(name string) bool { return used[name] })
	return saved, saved.readWeights(dir, all, weights)
}

// filesOf returns the names of the files that make up a checkpoint.
func filesOf(metadata *dcp.Metadata) map[string]bool {
	files := map[string]bool{dcp.MetadataName: true, backendFile: true, commonFile: true}
	for _, object := range metadata.Objects {
		files[object.Path] = true
	}
	for _, t := range metadata.Tensors {
		for _, chunk := range t.Chunks {
			files[chunk.Path] = true
		}
	}
	return files
}

// DataFiles opens those of a torch_dist checkpoint.
func DataFiles(dir layouts.Dir) func(name string) (tensor.File, error) {
	return func(name string) (tensor.File, error) { return openSaved(dir, name) }
}

func checkBackend(dir layouts.Dir) error {
	if !dir.Has(backendFile) {
		return fmt.Errorf("%s has %s but no %s, so it is an fsdp_dtensor or torch_dcp checkpoint, which moeckpt does not read; "+
			"save it with --ckpt-format torch_dist. If it was, the save or the copy did not finish", dir.Path("."), dcp.MetadataName, backendFile)
	}
	text, err := dir.ReadFile(backendFile)
	if err != nil {
		return err
	}
	var backend struct {
		Name string `json:"sharded_backend"`
	}
	if err := json.Unmarshal(text, &backend); err != nil {
		return fmt.Errorf("%s: %w", dir.Path(backendFile), err)
	}
	if backend.Name != "torch_dist" {
		return fmt.Errorf("%s: sharded_backend is %.40q; moeckpt reads torch_dist", dir.Path(backendFile), backend.Name)
	}
	return nil
}

// readCommon reads the top-level dictionary.
func (s *Saved) readCommon(dir layouts.Dir, objects []dcp.Object) (err error) {
	file, common := dir.Path(dcp.MetadataName), any(nil)
	if dir.Has(commonFile) {
		file, common, err = ReadTorchFile(dir, commonFile)
	} else if i := slices.IndexFunc(objects, func(o dcp.Object) bool { return o.Name == commonObject }); i >= 0 {
		file = dir.Path(objects[i].Path)
		common, err = dcp.ReadObject(objects[i], DataFiles(dir))
		if items, _ := pickle.AsSlice(common); len(items) == 1 {
			common = items[0]
		}
	}
	if err != nil {
		return err
	}
	if singleton, _ := pickle.Get[bool](common, "content_metadata", "singleton_local_shards"); singleton {
		return fmt.Errorf("%s: singleton_local_shards is set, and moeckpt does not read that naming; save without it", file)
	}
	s.Args, s.Common = argsOf(file, common), common
	if rest, _ := pickle.AsDict(common); rest != nil {
		s.Omitted.addState(cond.Pick(dir.Has(commonFile), commonFile, commonObject), rest)
		s.Omitted = slices.DeleteFunc(s.Omitted, func(o layouts.Omission) bool { return o.Bytes == 0 })
	}
	s.Iteration, _ = pickle.Get[int](common, "iteration")
	return s.Args.Err
}

// omitTensors accounts for the tensors that are no weights, keeps the optimizer's, and returns the weights.
func (s *Saved) omitTensors(where string, tensors []*dcp.Tensor) (weights []*dcp.Tensor, err error) {
	for _, t := range tensors {
		rule := omissionRule(t.Name)
		if rule == "" {
			if err := checkWeight(where, t.Info); err != nil {
				return nil, err
			}
			weights = append(weights, t)
			continue
		}
		var bytes int64 // The optimizer's flat buffers have gaps, which are not stored.
		for _, chunk := range t.Chunks {
			bytes += int64(chunk.Box.Size.Elements() * t.DType.Size())
		}
		s.Omitted.add(rule, t.Name, bytes)
		if rule == omit.OptimizerState {
			s.OptimizerTensors = append(s.OptimizerTensors, t)
		}
	}
	return weights, nil
}

// omitObjects accounts for each object once, however many shards it has, and keeps the optimizer's.
func (s *Saved) omitObjects(objects []dcp.Object) {
	at := map[string]int{}
	for _, object := range objects {
		if object.Name == commonObject {
			continue
		}
		if omissionRule(object.Name) == omit.OptimizerState {
			s.OptimizerObjects = append(s.OptimizerObjects, object)
		}
		name, _, _ := strings.Cut(object.Name, "/")
		if _, listed := at[name]; !listed {
			at[name] = len(s.Omitted)
			s.Omitted.add(cmp.Or(omissionRule(name), omit.TrainingState), name, 0)
		}
		s.Omitted[at[name]].Bytes += object.Length
	}
}

// readWeights proves that the chunks tile each tensor, which Megatron does not.
func (s *Saved) readWeights(dir layouts.Dir, all *Rank, weights []*dcp.Tensor) error {
	chunks, err := distcp.Chunks(weights, DataFiles(dir))
	if err != nil {
		return err
	}
	for i, t := range weights {
		for _, chunk := range chunks[i] {
			s.Tensors = append(s.Tensors, chunk.View)
		}
		if all.Chunks[0][t.Name], err = shard.NewStored(t.Shape, chunks[i]); err != nil {
			return fmt.Errorf("%s: %s: %w", all.File, t.Name, err)
		}
	}
	return nil
}

package megatron

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// commonObject holds, from release 0.19 on, what common.pt held.
const commonObject = "common_state/shard_0_1"

// A savedDist is what a torch_dist directory holds.
type savedDist struct {
	index     string
	state     stateDict
	tensors   []tensor.View
	omitted   omissions
	args      *args
	iteration int
}

func (l *layout) openDist(dir layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	saved, err := readDist(dir)
	if err != nil {
		return nil, err
	}
	rows, err := saved.state.embeddingRows(saved.index)
	if err != nil {
		return nil, err
	}
	a, stored := saved.args, stateDicts{saved.state}
	r, err := readArchitecture(kindDist, a, stored, rows, hints)
	if err != nil {
		return nil, err
	}
	d, arch := foundDialect(kindDist, a, stored), summarise(r.spec)
	s := site{
		spec: r.spec, dialect: d, chunk: arch.wholeModel(), dense: whole, experts: whole, width: whole, vocabRows: rows,
		layerAxis: allEqual(arch.sparse()) && !saved.state.hasPrefix("decoder.layers.0."), stored: saved.state,
	}
	var binder shard.Binder
	if err := binder.Bind(saved.index, saved.state, l.place(s)); err != nil {
		return nil, err
	}
	g := a.grid()
	g.chunkLayers = a.chunkLayers(g.pipeline, len(r.spec.Layers))
	c, err := r.checkpoint(&binder, d, g, rows)
	if err != nil {
		return nil, err
	}
	c.Tensors, c.Omitted = saved.tensors, append(c.Omitted, saved.omitted...)
	c.Iteration = saved.iteration
	c.Ranks = &distRanks{spec: r.spec, state: saved.state}
	return c, nil
}

func (arch *architecture) wholeModel() chunk {
	return chunk{layers: len(arch.Layers), embedding: true, finalNorm: true, head: true, mtp: true}
}

// chunkLayers returns the pipeline that the commonest flags describe, or nil if they describe none.
func (a *args) chunkLayers(p pipeline, layers int) []int {
	if text, ok := a.values["pipeline_model_parallel_layout"].(string); ok {
		var counts []int
		for chunk := range strings.SplitSeq(text, "|") {
			counts = append(counts, strings.Count(chunk, "t"))
		}
		return pick(len(counts) == p.pp*p.vpp && sum(counts) == layers, counts, nil)
	}
	stages := make([]int, p.pp)
	stages[0] = a.size("decoder_first_pipeline_num_layers", 0, maxLayers)
	stages[p.pp-1] = a.size("decoder_last_pipeline_num_layers", 0, maxLayers)
	left, open := layers-sum(stages), p.pp-min(stages[0], 1)-min(stages[p.pp-1], 1)
	for i := range stages {
		stages[i] = cmp.Or(stages[i], left/max(open, 1))
	}
	if p.pp > layers {
		return nil
	}
	p, _ = p.withStages(stages, layers) // no chunks if the stages do not add up
	return p.chunkLayers
}

func readDist(dir layouts.Dir) (*savedDist, error) {
	if err := checkBackend(dir); err != nil {
		return nil, err
	}
	index, err := dir.Open(dcp.MetadataName)
	if err != nil {
		return nil, fmt.Errorf("%w; it is written last, and a copy made with * leaves it behind", err)
	}
	metadata, err := dcp.ReadMetadata(index)
	if err != nil {
		return nil, err
	}
	saved := &savedDist{index: index.Name(), state: stateDict{}}
	if err := saved.readCommon(dir, metadata.Objects); err != nil {
		return nil, err
	}
	saved.omitObjects(metadata.Objects)
	var weights []*dcp.Tensor
	used := map[string]bool{dcp.MetadataName: true, backendFile: true, commonFile: true}
	for _, object := range metadata.Objects {
		used[object.Path] = true
	}
	for _, t := range metadata.Tensors {
		var bytes int64 // The optimizer's flat buffers have gaps, which are not stored.
		for _, chunk := range t.Chunks {
			used[chunk.Path], bytes = true, bytes+int64(chunk.Box.Size.Elements()*t.DType.Size())
		}
		if rule := omissionRule(t.Name); rule != "" {
			saved.omitted.add(rule, t.Name, bytes)
		} else if err := checkWeight(saved.index, t.Info); err != nil {
			return nil, err
		} else {
			weights = append(weights, t)
		}
	}
	saved.omitted.addFiles(dir, ".", func(name string) bool { return used[name] })
	return saved, saved.readWeights(dir, weights)
}

func dataFiles(dir layouts.Dir) func(name string) (tensor.File, error) {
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

// readCommon finds the args. Megatron-Bridge keeps its own in a YAML file.
func (s *savedDist) readCommon(dir layouts.Dir, objects []dcp.Object) (err error) {
	file, common := s.index, any(nil)
	if dir.Has(commonFile) {
		file, common, err = readTorchFile(dir, commonFile)
	} else if i := slices.IndexFunc(objects, func(o dcp.Object) bool { return o.Name == commonObject }); i >= 0 {
		file = dir.Path(objects[i].Path)
		common, err = dcp.ReadObject(objects[i], dataFiles(dir))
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
	s.args = argsOf(file, common)
	if rest, _ := pickle.AsDict(common); rest != nil {
		s.omitted.addState(pick(dir.Has(commonFile), commonFile, commonObject), rest)
		s.omitted = slices.DeleteFunc(s.omitted, func(o layouts.Omission) bool { return o.Bytes == 0 })
	}
	s.iteration, _ = pickle.Get[int](common, "iteration")
	if dir.Has(bridgeFile) {
		if s.args, err = bridgeArgs(dir); err != nil {
			return err
		}
	}
	return s.args.err
}

// omitObjects lists each object once, however many shards it has.
func (s *savedDist) omitObjects(objects []dcp.Object) {
	at := map[string]int{}
	for _, object := range objects {
		if object.Name == commonObject {
			continue
		}
		name, _, _ := strings.Cut(object.Name, "/")
		if _, listed := at[name]; !listed {
			at[name] = len(s.omitted)
			s.omitted.add(cmp.Or(omissionRule(name), ruleTraining), name, 0)
		}
		s.omitted[at[name]].Bytes += object.Length
	}
}

// readWeights proves that the chunks tile each tensor, which Megatron does not.
func (s *savedDist) readWeights(dir layouts.Dir, weights []*dcp.Tensor) error {
	views, err := dcp.Views(weights, dataFiles(dir))
	if err != nil {
		return err
	}
	for i, t := range weights {
		chunks := make([]shard.Chunk, len(t.Chunks))
		for j, chunk := range t.Chunks {
			chunks[j] = shard.Chunk{Box: chunk.Box, View: views[i][j]}
		}
		if s.state[t.Name], err = shard.NewStored(t.Shape, chunks); err != nil {
			return fmt.Errorf("%s: %s: %w", s.index, t.Name, err)
		}
	}
	s.tensors = slices.Concat(views...)
	return nil
}
